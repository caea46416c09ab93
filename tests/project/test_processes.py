"""A run of the tests leaves no process behind."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.processes import has_ended, isolated
from tests.support.server import wait_until

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    "ending", [signal.SIGALRM, signal.SIGINT, signal.SIGKILL], ids=["timeout", "exception", "killed"]
)
@pytest.mark.parametrize("like_ray", [False, True], ids=["plain", "in new sessions"])
def test_grandchildren_end_however_the_test_ends(tmp_path, like_ray, ending):
    command = ["sh", "-c", "setsid sleep 250 & wait" if like_ray else "sleep 250 & wait"]
    command = isolated(*command) if like_ray else command
    (tmp_path / "test_hung.py").write_text(f"import subprocess\ndef test(): subprocess.run({command!r})\n")
    plugins = ["-p", "tests.support.processes", "-p", "pytest_timeout"]
    with subprocess.Popen(
        [sys.executable, "-m", "pytest", *plugins, "--timeout=250", "--rootdir", tmp_path, tmp_path],
        cwd=ROOT,
        env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        # A shell's background job inherits an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as run:

        def family_with_sleep():
            family = psutil.Process(run.pid).children(recursive=True)
            names = [process.name() for process in family if not has_ended(process)]
            return family if "sleep" in names else None

        family = wait_until(family_with_sleep)
        run.send_signal(ending)
    assert run.returncode != 0
    assert wait_until(lambda: all(map(has_ended, family)))


def test_this_run_guards_its_own_children():
    group = subprocess.check_output([sys.executable, "-c", "import os; print(os.getpgrp())"])
    assert "kill -KILL 0" in psutil.Process(int(group)).cmdline()[-1]
