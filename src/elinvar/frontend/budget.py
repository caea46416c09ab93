"""Divides one memory budget among several models. A model keeps its part, and so its context, for good."""

import itertools
import logging
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from elinvar.system import available_memory
from elinvar.worker.footprint import Footprint

_log = logging.getLogger(__name__)

# By default the rest of the free memory is left for the processes themselves, and for a step's rows.
_DEFAULT_SHARE = 0.9
# As with one model, caches then grow into only half of what nobody needs.
_DEFAULT_SPARE_SHARE = 0.5


class Budget(NamedTuple):
    bytes: int
    spare_share: float = 1
    """Caches get this share of what is left once each is useful."""

    @classmethod
    def within(cls, limit: int | None) -> "Budget":
        """`limit` is --memory-gb, in bytes."""
        free = available_memory()
        if limit is None:
            return cls(int(_DEFAULT_SHARE * free), _DEFAULT_SPARE_SHARE)
        if limit > free:
            _log.warning("Only %.1f GB of memory is free, so that is the budget, not --memory-gb", free / 1e9)
        return cls(min(limit, free))

    def divide(self, footprints: Sequence[Footprint]) -> list[int]:
        """Each model's part. Larger caches never keep apart two models that fit together with useful ones."""
        needs = [min(footprint.useful, self.bytes) for footprint in footprints]
        models = range(len(needs))
        pairs = itertools.combinations_with_replacement(models, 2)
        parts = [self.bytes] * len(needs)
        for company in {frozenset(self.fill(needs, [*pair, *models])) for pair in pairs}:
            spare = int(self.spare_share * (self.bytes - sum(needs[model] for model in company)))
            # What one has no use for goes to those after it.
            in_order = sorted(company, key=lambda model: _most_extra(footprints[model]))
            for done, model in enumerate(in_order):
                extra = int(min(spare // (len(company) - done), _most_extra(footprints[model])))
                spare -= extra
                parts[model] = min(parts[model], needs[model] + extra)
        return parts

    def fill(self, sizes: Sequence[int], order: Iterable[int]) -> list[int]:
        """The indices of the sizes that fit, when they are taken in this order."""
        taken = []
        left = self.bytes
        for index in dict.fromkeys(order):
            if sizes[index] <= left:
                taken.append(index)
                left -= sizes[index]
        return taken


def _most_extra(footprint: Footprint) -> float:
    return max(0, footprint.largest_cache - footprint.useful_cache)
