"""The CPU back end of a model that may share the machine with others."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from elinvar.backend.base import GroupShape, Ops, PackedMatrix, Rows
from elinvar.backend.cpu.backend import CpuBackend
from elinvar.backend.cpu.program import CpuProgram
from elinvar.backend.cpu.turns import Seat, Turns


class SharingBackend(CpuBackend):
    """Counts its memory, and keeps within a `limit` of bytes. With a `seat`, it takes turns on the cores."""

    def __init__(self, threads: int | None, limit: int | None = None, seat: Seat | None = None) -> None:
        super().__init__(threads)
        self.turns = Turns(seat) if seat else None
        self._threads = threads
        self._limit = limit
        self._pool_bytes = 0

    @property
    def memory_bytes(self) -> int:
        """Of its weights, and of its caches once they are full."""
        return self._arena.taken_bytes + self._pool_bytes

    def free_bytes(self) -> int:
        available = super().free_bytes()
        return available if self._limit is None else min(available, self.cache_bytes())

    def cache_bytes(self) -> int:
        """What the weights leave for caches. Under a limit it is the same at every load."""
        if self._limit is None:
            return self.free_bytes()
        return max(0, self._limit - self._arena.taken_bytes)

    def for_other_weights(self) -> "SharingBackend":
        """A back end that packs them while this one runs. They must fit its limit beside the same caches."""
        self._arena.close()
        # The caches fill the limit, and the size of weights is only estimated before they are loaded.
        slack = self._arena.taken_bytes // 10 + 2**20
        limit = None if self._limit is None else self._limit - self._pool_bytes + slack
        return SharingBackend(self._threads, limit)

    def allocate(self, size: int) -> NDArray[np.uint8]:
        """Memory for weights that are packed already."""
        return self._arena.take(size)

    def pack(self, *arguments: Any, **settings: Any) -> PackedMatrix:
        """This is the part of loading that uses every core."""
        if self.turns:
            self.turns.take()
        matrix = super().pack(*arguments, **settings)
        if self.turns:
            self.turns.leave()
        return matrix

    def compile(
        self, forward: Callable[[Ops], Rows], shapes: Sequence[GroupShape], blocks: Sequence[int]
    ) -> CpuProgram:
        program = super().compile(forward, shapes, blocks)
        self._pool_bytes += sum(pool.nbytes for pool in program.pools)
        if self.turns:
            program.take_turns(self.turns)
        return program
