"""Large buffers on huge pages, which cost no memory until they are written."""

import mmap
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from elinvar import system

_CACHE_LINE = 64
_CHUNK_BYTES = 256 << 20


def reserve(size: int) -> NDArray[np.uint8]:
    if size == 0:
        return np.empty(0, np.uint8)
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    system.prefer_huge_pages(memory)
    return np.frombuffer(memory, np.uint8)


class Arena:
    """Lays matrices end to end, so that they share huge pages."""

    def __init__(self, place: Callable[[NDArray[np.uint8]], None] | None = None) -> None:
        """`place` is given each buffer before anything has touched it."""
        self._place = place
        self.taken_bytes = 0
        self._rest: NDArray[np.uint8] = np.empty(0, np.uint8)

    def close(self) -> None:
        """Lets go of its unused rest, so that the memory is freed with the last of its matrices."""
        self._rest = np.empty(0, np.uint8)

    def take(self, size: int) -> NDArray[np.uint8]:
        if size > len(self._rest):
            self._rest = reserve(max(size, _CHUNK_BYTES))
        self.taken_bytes += size
        taken = self._rest[:size]
        self._rest = self._rest[size + -size % _CACHE_LINE :]
        if self._place:
            self._place(taken)
        return taken
