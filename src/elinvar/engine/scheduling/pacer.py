"""Decides how much prompt reading fits between two tokens of a running stream."""

import math

TARGET_PAUSE = 0.1
"""Seconds. Ten tokens a second is still faster than people read."""

MIN_SLICE = 16
"""Fewer prompt tokens than this take no less time: the step is bound by reading the weights."""

_SMOOTHING = 0.4


class Pacer:
    """Measures work in tokens: one at position p counts as 1 + p / `parity`, for its attention."""

    def __init__(self, parity: float) -> None:
        self._parity = parity
        self._seconds_per_work: float | None = None

    def work(self, position: int, count: int) -> float:
        return count * (1 + (position + count / 2) / self._parity)

    def tokens_within(self, position: int, work: float) -> int:
        """The inverse of `work`."""
        base = self._parity + position
        return int(math.sqrt(base * base + 2 * self._parity * max(work, 0)) - base)

    def budget(self) -> float:
        """The work of a step that lasts the target pause."""
        return TARGET_PAUSE / self._seconds_per_work if self._seconds_per_work else MIN_SLICE

    def observe(self, work: float, seconds: float) -> None:
        """Learns from a step that read at least `MIN_SLICE` prompt tokens."""
        rate, known = seconds / work, self._seconds_per_work
        self._seconds_per_work = rate if known is None else known + _SMOOTHING * (rate - known)
