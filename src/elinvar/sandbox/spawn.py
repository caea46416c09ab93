"""Starts one of Elinvar's modules as a process of its own."""

import os
import socket
import subprocess
import sys
from collections.abc import Sequence

from elinvar import system


def spawn(
    module: str, inherited: Sequence[int] = (), **environment: str
) -> tuple["subprocess.Popen[bytes]", socket.socket]:
    """The process, and a socket to it. The module's argument is the descriptor of the other end.

    The process also gets the `inherited` descriptors.
    """
    ours, theirs = system.socket_pair()
    search_path = os.pathsep.join(filter(None, sys.path))
    with theirs:
        # Its own session keeps a terminal's Ctrl-C for its parent, which decides when it ends.
        # -P keeps files in the working directory from standing in for modules.
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, str(theirs.fileno())],
            pass_fds=[theirs.fileno(), *inherited],
            stdin=subprocess.DEVNULL,
            start_new_session=True,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1", "PYTHONPATH": search_path} | environment,
        )
    return process, ours
