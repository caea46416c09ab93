"""Where engines run: on this machine, or on Ray."""

import importlib.util
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

from elinvar.checkpoint.folder import ModelFolder
from elinvar.errors import SetupError
from elinvar.model.loading.loader import OnProgress, find_model, read_model
from elinvar.model.pooler import Pooler
from elinvar.request.options import EngineOptions, flag
from elinvar.worker import messages
from elinvar.worker.build import Built, build_engine
from elinvar.worker.footprint import footprint_of
from elinvar.worker.launcher import Exit, Worker, WorkerProcess
from elinvar.worker.runner import LocalRunner


class Placement(Protocol):
    load: messages.Load
    """What its workers are told to load."""

    def launch(
        self,
        load: messages.Load,
        on_report: Callable[[messages.Report], None],
        on_exit: Callable[[Exit], None],
    ) -> Worker:
        """Starts a worker, for `EngineClient`."""

    def build_here(self, on_progress: OnProgress) -> Built:
        """Builds an engine in this process, for `LLM`."""


class _ThisMachine:
    def __init__(self, folder: ModelFolder, options: EngineOptions) -> None:
        self.load = messages.Load(str(folder.root), options)
        self._folder = folder

    def launch(
        self,
        load: messages.Load,
        on_report: Callable[[messages.Report], None],
        on_exit: Callable[[Exit], None],
    ) -> Worker:
        return WorkerProcess(on_report, on_exit, load.seat.descriptors if load.seat else ())

    def build_here(self, on_progress: OnProgress) -> Built:
        options = self.load.options
        return build_engine(self._folder, options, lambda: LocalRunner(self._folder, options, on_progress))


def placement(model: str, folder: ModelFolder, options: EngineOptions) -> Placement:
    """It may download the draft model."""
    _check_generator_flags(folder, options)
    if options.draft_model:
        draft = find_model(options.draft_model, None, None, "generate")
        # On a cluster each machine downloads for itself.
        if options.ray_address is None or os.path.exists(os.path.expanduser(options.draft_model)):
            options = replace(options, draft_model=str(draft.root))
    if options.memory_limit is not None:
        footprint_of(folder, options).check(options.memory_limit)
    if not options.uses_ray:
        return _ThisMachine(folder, options)
    needed = ("ray", "torch") if options.shards > 1 else ("ray",)
    if not all(map(importlib.util.find_spec, needed)):
        raise SetupError("replicas and parallel layouts need Ray; install Elinvar with its [ray] extra")
    from elinvar.cluster.placement import OnRay  # Imported late, since it imports Ray.

    return OnRay(model, folder, options)


def _check_generator_flags(folder: ModelFolder, options: EngineOptions) -> None:
    given = [flag(name) for name in ("speculate", "draft_model", "chat_template") if getattr(options, name)]
    if not given:
        return
    model = read_model(folder, options.max_model_len, options.task)
    if isinstance(model, Pooler):
        task = model.settings.task
        raise SetupError(f"{given[0]} is for models that generate, and this one's task is {task}")
