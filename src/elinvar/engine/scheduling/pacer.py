"""Decides how much prefill fits between two tokens of a running stream."""

import math

TARGET_PAUSE = 0.1
"""Seconds. Ten tokens a second is still faster than people read."""

MIN_SLICE = 16
"""Fewer prompt tokens than this take no less time: the step is bound by reading the weights."""

_SMOOTHING = 0.4


class Pacer:
    """Learns what work costs. A token at position p counts as 1 + p / `break_even` units of work."""

    def __init__(self, break_even: float) -> None:
        """`break_even` is the position at which a token's attention costs as much as its matrices."""
        self._break_even = break_even
        self._seconds_per_work: float | None = None

    def work(self, position: int, count: int) -> float:
        return count * (1 + (position + count / 2) / self._break_even)

    def tokens_within(self, position: int, work: float) -> int:
        """The inverse of `work`."""
        base = self._break_even + position
        return int(math.sqrt(base * base + 2 * self._break_even * max(work, 0)) - base)

    def budget(self) -> float:
        """The work of a step that lasts the target pause."""
        return TARGET_PAUSE / self._seconds_per_work if self._seconds_per_work else MIN_SLICE

    def observe(self, work: float, seconds: float) -> None:
        """Learns from a step with at least `MIN_SLICE` tokens of prefill."""
        rate = seconds / work
        known = self._seconds_per_work
        self._seconds_per_work = rate if known is None else known + _SMOOTHING * (rate - known)
