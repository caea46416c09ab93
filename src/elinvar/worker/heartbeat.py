"""Tells the frontend that a busy worker is alive, from a thread, since a step may be long."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from elinvar.worker.messages import Alive, Report

_BEATS_PER_TIMEOUT = 5
# A step that lasts this many timeouts is stuck, though its process is alive.
_TIMEOUTS_PER_STEP = 30


class Heartbeat:
    def __init__(self, send: Callable[[Report], None], timeout: float) -> None:
        self.clock: Callable[[], float] = time.monotonic
        """Times a step."""
        self._send = send
        self._timeout = timeout
        self._deadline = float("inf")
        self._busy = threading.Event()
        self._busy.set()
        threading.Thread(target=self._beat, daemon=True).start()

    def begin_step(self) -> None:
        self._deadline = self.clock() + _TIMEOUTS_PER_STEP * self._timeout
        if not self._busy.is_set():
            self._busy.set()

    def rest(self) -> None:
        self._busy.clear()

    @contextmanager
    def beating(self) -> Iterator[None]:
        """Surrounds work in another thread, which may go on while the steps rest."""
        ended = threading.Event()

        def beat() -> None:
            while not ended.wait(self._timeout / _BEATS_PER_TIMEOUT):
                self._send(Alive())

        threading.Thread(target=beat, daemon=True).start()
        try:
            yield
        finally:
            ended.set()

    def _beat(self) -> None:
        while self._busy.wait():
            if self.clock() < self._deadline:
                self._send(Alive())
            time.sleep(self._timeout / _BEATS_PER_TIMEOUT)
