"""SIGINT and SIGTERM. The first asks the server to stop, and the second makes sure that it does."""

import asyncio
import atexit
import os
import signal
import threading
import time
from collections.abc import Callable

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# After a second signal, this long is left for sending open requests their errors.
_LAST_SECONDS = 1.0


def handle_signals(on_signal: Callable[[], None]) -> None:
    """Calls `on_signal` in the running event loop for each signal.

    Soon after the second, the process exits whatever its event loop and its threads are doing.
    """
    loop = asyncio.get_running_loop()
    signalled_twice = threading.Event()
    threading.Thread(target=_exit_after, args=[signalled_twice], daemon=True).start()
    num_signals = 0

    def handle(number: int, frame: object) -> None:
        nonlocal num_signals
        num_signals += 1
        if num_signals == 2:
            signalled_twice.set()
        if not loop.is_closed():
            loop.call_soon_threadsafe(on_signal)

    for number in _SIGNALS:
        signal.signal(number, handle)
    atexit.register(_ignore_signals)


def _ignore_signals() -> None:
    """Python puts back the default handlers as it ends, unless signals are ignored."""
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def _exit_after(event: threading.Event) -> None:
    """Exits without waiting for other threads. Child processes end when they find their parent gone."""
    event.wait()
    time.sleep(_LAST_SECONDS)
    # Otherwise only cleaning up is left, such as stopping a private Ray, and it should not be cut short.
    if threading.main_thread().is_alive():
        atexit.unregister(_ignore_signals)
        atexit._run_exitfuncs()
        os._exit(0)
