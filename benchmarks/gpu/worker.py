"""Runs stages in another process, since a fault on a GPU spoils the whole process that caused it."""

import os
import traceback
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from multiprocessing import get_context

import psutil

from benchmarks.gpu.run import Run
from benchmarks.gpu.stages import Stage


class Worker:
    """Stages share its process, and so a loaded model, until one raises, crashes or hangs."""

    def __init__(self, run: Run, timeout: float) -> None:
        self._run = run
        self._timeout = timeout
        self._pool: ProcessPoolExecutor | None = None

    def __enter__(self) -> "Worker":
        self._start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def passes(self, stage: Stage) -> bool:
        pool = self._pool or self._start()
        try:
            after = pool.submit(_run_stage, stage, self._run).result(self._timeout)
        except Exception as error:
            is_late = isinstance(error, TimeoutError) and not error.__cause__
            details = "".join(traceback.format_exception(error.__cause__ or error))
            self._run.say(f"FAIL  {f'no end after {self._timeout:.0f} s' if is_late else details}")
            self._stop()
            return False
        self._run.figures = after.figures
        if stage.spoils_process:
            self._stop()
        return not after.failures

    def _start(self) -> ProcessPoolExecutor:
        self._pool = ProcessPoolExecutor(1, get_context("spawn"))
        self._process = psutil.Process(self._pool.submit(os.getpid).result())
        self._pool.submit(_import_early)
        return self._pool

    def _stop(self) -> None:
        if not self._pool:
            return
        with suppress(psutil.NoSuchProcess):
            for process in [self._process, *self._process.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        self._pool.shutdown()
        self._pool = None


def _import_early() -> None:
    """This takes seconds, during which the first checkpoint is written."""
    import elinvar.backend.cuda.backend  # noqa: F401


def _run_stage(stage: Stage, run: Run) -> Run:
    stage.load()(run)
    return run
