"""The back end's own tests, on the GPU."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

from benchmarks.gpu import engines
from benchmarks.gpu.run import Run

_MOST_WORKERS = 14
"""Each has a CUDA context, and small models, in the GPU's memory."""
_SHOWN = 20


def run_tests(run: Run) -> None:
    engines.release()
    command = [sys.executable, "-u", "-m", "pytest", "tests/backend/cuda", "-k", run.sizes.test_filter]
    command += ["-v", "--tb=short", "--durations=10", "--continue-on-collection-errors"]
    # That one needs no GPU, and takes minutes.
    command += ["--ignore", "tests/backend/cuda/test_compiling.py"]
    if importlib.util.find_spec("xdist"):
        command += [
            "-n",
            str(min(_MOST_WORKERS, max(1, len(os.sched_getaffinity(0)) - 2))),
            "--dist",
            "worksteal",
        ]
    log = run.folder / "tests.txt"
    with log.open("w") as file:
        status = subprocess.call(command, stdout=file, stderr=file, cwd=Path(__file__).parents[2])
    lines = log.read_text().strip().splitlines()
    run.check(status == 0, f"{lines[-1].strip('= ')}; see {log.name}")
    for line in [line for line in lines if line.startswith(("FAILED", "ERROR"))][:_SHOWN]:
        run.say(f"      {line}")
