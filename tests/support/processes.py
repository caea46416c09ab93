"""Makes sure that no process outlives the run that started it, however the run ends."""

import os
import subprocess
import sys
from unittest import mock

import psutil
import pytest


@pytest.fixture(scope="session", autouse=True)
def children_end_with_the_run():
    """Puts every child process into one process group, which is killed at the end.

    The group's leader does the killing, when its input closes. That also happens if pytest gets
    SIGKILL, when no `finally` runs. A worker has a session of its own, and ends when its server does.
    """
    start = subprocess.Popen.__init__
    command = ["sh", "-c", "read _; kill -KILL 0"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, process_group=0) as leader:

        def start_in_group(process, *arguments, **options):
            if not options.get("start_new_session"):
                options.setdefault("process_group", leader.pid)
            start(process, *arguments, **options)

        with mock.patch.object(subprocess.Popen, "__init__", start_in_group):
            yield


def isolated(*command):
    """The command line that runs `command` with no network but loopback, in a PID namespace of its own.

    Ray's processes leave their process group, but cannot leave the namespace, which the kernel
    empties when `unshare` dies. Skips the test where there are no such namespaces, except in CI.
    """
    unshare = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--fork", "--kill-child"]
    # The shell stays as process 1, to reap orphans.
    prefix = [*unshare, "sh", "-c", 'ip link set lo up && "$@"; exit', "sh"]
    if sys.platform != "linux" or subprocess.run([*prefix, "true"]).returncode:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up("needs `ip`, and `unshare` with user, network and PID namespaces")
    return [*prefix, *command]


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
