"""Bounds the memory of the fork server's children, where the kernel cannot."""

import os
import signal
import time
from contextlib import suppress

import psutil

# A process can pass its bound by what it writes in this time, which is about 100 MB.
_CHECK_SECONDS = 0.02


class MemoryWatch:
    """Kills a child whose resident memory has outgrown its parent's by more than it may."""

    def __init__(self) -> None:
        self._limits: dict[int, tuple[psutil.Process, int]] = {}
        self._killed: set[int] = set()
        self._next_check = 0.0

    @property
    def timeout(self) -> float | None:
        """How long the caller may sleep before the next `check`."""
        return max(0.0, self._next_check - time.monotonic()) if self._limits else None

    def add(self, pid: int, memory_bytes: int) -> None:
        with suppress(psutil.NoSuchProcess):
            self._limits[pid] = psutil.Process(pid), psutil.Process().memory_info().rss + memory_bytes

    def remove(self, pid: int) -> bool:
        """Forgets a child, and returns whether this watch has killed it."""
        self._limits.pop(pid, None)
        was_killed = pid in self._killed
        self._killed.discard(pid)
        return was_killed

    def check(self) -> None:
        if time.monotonic() < self._next_check:
            return
        self._next_check = time.monotonic() + _CHECK_SECONDS
        for pid, (child, limit) in self._limits.items():
            with suppress(psutil.Error):  # It has ended.
                if child.memory_info().rss > limit:
                    os.kill(pid, signal.SIGKILL)
                    self._killed.add(pid)
