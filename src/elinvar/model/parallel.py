"""Which part of a model one process holds."""

import itertools
import math
from dataclasses import dataclass

from elinvar.backend.base import PANEL


@dataclass(frozen=True)
class Split:
    """A dimension, cut into one run for each rank."""

    sizes: list[int]
    own: range

    @property
    def total(self) -> int:
        return sum(self.sizes)

    @property
    def is_whole(self) -> bool:
        return len(self.sizes) == 1


@dataclass(frozen=True)
class Shard:
    """A rank of a pipeline stage.

    Stages take runs of layers. A stage's ranks split each matrix by its outputs, so every output is
    computed whole in one place, and any split gives the same bits.
    """

    rank: int = 0
    ranks: int = 1
    stage: int = 0
    stages: int = 1

    @property
    def is_first(self) -> bool:
        return self.stage == 0

    @property
    def is_last(self) -> bool:
        return self.stage == self.stages - 1

    def layers(self, count: int) -> range:
        return _cut(count, 1, self.stages, self.stage).own

    def split(self, size: int) -> Split:
        # Kernels compute outputs a panel at a time, so other cuts would waste work.
        unit = PANEL if size >= PANEL * self.ranks else 1
        return _cut(size, unit, self.ranks, self.rank)

    def split_heads(self, kv_heads: int, size: int) -> Split:
        """Cuts only between KV heads, each of which has an equal part of `size`."""
        return _cut(size, size // kv_heads, self.ranks, self.rank)


WHOLE = Shard()


def _cut(size: int, unit: int, parts: int, own: int) -> Split:
    """Cuts `size` into nearly equal parts, at multiples of `unit`."""
    units = math.ceil(size / unit)
    edges = [min(size, math.ceil(units * part / parts) * unit) for part in range(parts + 1)]
    sizes = [stop - start for start, stop in itertools.pairwise(edges)]
    return Split(sizes, range(edges[own], edges[own + 1]))
