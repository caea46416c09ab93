"""Talks to the hub in a child process, since the hub's library cannot be interrupted in its threads.

The child ends as soon as its standard input closes: when its caller gives up, or dies.
"""

import asyncio
import json
import os
import selectors
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

from elinvar.errors import SetupError

_T = TypeVar("_T")
_PROGRAM = Path(__file__).with_name("hub_process.py")
_POLL_SECONDS = 0.1

_cancelled: ContextVar[threading.Event | None] = ContextVar("cancelled", default=None)


async def in_download_thread(function: Callable[..., _T], *arguments: object) -> _T:
    """`asyncio.to_thread` for a function that may download. Cancelling it stops the download."""
    cancelled = threading.Event()

    def run() -> _T:
        _cancelled.set(cancelled)  # The thread has a copy of the context.
        return function(*arguments)

    try:
        return await asyncio.to_thread(run)
    finally:
        cancelled.set()


def ask_hub(operation: str, model: str, revision: str | None, *arguments: object) -> Any:
    """Runs one of the operations in hub_process.py, and returns its result."""
    from huggingface_hub import constants

    request = json.dumps([operation, model, revision, *arguments])
    variables = {
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        "HF_HUB_CACHE": constants.HF_HUB_CACHE,
    }
    cancelled = _cancelled.get()
    # Its own session keeps a terminal's Ctrl-C for the caller.
    with subprocess.Popen(
        [sys.executable, "-P", _PROGRAM],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
        env=os.environ | variables,
    ) as child:
        assert child.stdin and child.stdout
        print(request, file=child.stdin, flush=True)
        with selectors.DefaultSelector() as selector:
            selector.register(child.stdout, selectors.EVENT_READ)
            while not selector.select(_POLL_SECONDS):
                if cancelled and cancelled.is_set():
                    raise CancelledError
        line = child.stdout.readline()
    if not line:
        raise SetupError(f"the download of {model} ended unexpectedly, with status {child.returncode}")
    reply = json.loads(line)
    if "error" in reply:
        raise SetupError(reply["error"])
    return reply["result"]
