"""Inside a sandbox process: runs calls, within limits on their time and memory."""

import gc
import os
import resource
import signal
import sys
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from elinvar import system
from elinvar.errors import ElinvarError
from elinvar.sandbox.channel import Channel

# Exit statuses.
LET_GO = 0
OUT_OF_MEMORY = 70
OUT_OF_STACK = 71

# A large input is many objects that stay alive, and frequent collections would walk them again and again.
_OBJECTS_PER_COLLECTION = 50_000


def outcome(function: Callable[..., Any], *arguments: Any) -> tuple[Any, Exception | None]:
    """A call's result, or else its error, in a form that can be sent."""
    try:
        return function(*arguments), None
    except (MemoryError, RecursionError):
        raise
    except ElinvarError as error:
        return None, error
    except Exception:
        return None, RuntimeError(f"a sandbox process failed:\n{traceback.format_exc()}")


def serve_calls(channel: Channel, state: Any, memory_bytes: int) -> NoReturn:
    status = 1
    try:
        _confine(memory_bytes)
        gc.set_threshold(_OBJECTS_PER_COLLECTION)
        while True:
            _serve_call(channel, state)
    except (EOFError, ConnectionError):
        status = LET_GO
    except MemoryError:
        status = OUT_OF_MEMORY
    except RecursionError:
        status = OUT_OF_STACK
    finally:
        os._exit(status)


def _serve_call(channel: Channel, state: Any) -> None:
    function, arguments, seconds = channel.receive()
    # Its signal has no handler, so it also ends native code. CPU time does not depend on the load.
    signal.setitimer(signal.ITIMER_PROF, seconds)
    channel.send(outcome(function, state, *arguments))
    signal.setitimer(signal.ITIMER_PROF, 0)


def _confine(memory_bytes: int) -> None:
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # A library's last words may quote a user's text, which must not reach the log raw.
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    system.limit_memory(memory_bytes)
