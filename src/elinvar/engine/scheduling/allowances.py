"""Decides how many of one submission's sequences fit into a step that it shares with others."""

import math
from collections import Counter, defaultdict

from elinvar.engine.scheduling.batch import ScheduledChunk
from elinvar.engine.scheduling.pacer import MIN_SLICE, TARGET_PAUSE
from elinvar.engine.scheduling.waiting import WaitingQueue

_MAX_GROWTH = 2


class Allowances:
    """Learns from the length of whole steps, so it need not know what makes a sequence costly.

    A submission starts with `MIN_SLICE` sequences a step, and gets more while steps stay within the
    target pause. It is never held below the size of the smallest other submission that is running, so one
    that runs alone, or among its equals, has no limit.
    """

    def __init__(self, slots: Counter[int], waiting: WaitingQueue) -> None:
        """`slots` counts each submission's running sequences."""
        self._slots = slots
        self._waiting = waiting
        self._used: dict[int, int] = {}
        self._growth = 1.0

    def of(self, submission: int) -> float:
        others = (
            count + self._waiting.count(other) for other, count in self._slots.items() if other != submission
        )
        return max(MIN_SLICE, self._learnt(submission), min(others, default=math.inf))

    def allows_more(self, submission: int, used: int) -> bool:
        return used < MIN_SLICE or used < self._learnt(submission) or used < self.of(submission)

    def observe(self, chunks: list[ScheduledChunk], seconds: float) -> None:
        self._growth = min(_MAX_GROWTH, TARGET_PAUSE / seconds)
        self._used = usage(chunks)

    def _learnt(self, submission: int) -> float:
        return self._used.get(submission, 0) * self._growth


def usage(chunks: list[ScheduledChunk]) -> defaultdict[int, int]:
    """How much of its allowance each submission uses."""
    used: defaultdict[int, int] = defaultdict(int)
    for chunk in chunks:
        sequence = chunk.sequence
        used[sequence.submission] += sequence.weight
    return used
