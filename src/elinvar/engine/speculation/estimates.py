"""What drafting gains and costs, learnt while serving."""

import bisect
import math
from typing import Self

# Guesses are told apart by the probability that the drafter gave them.
_CONFIDENCES = [math.log(probability) for probability in (0.2, 0.4, 0.6, 0.8, 0.95)]
_FIRST_RATES = (0.3, 0.45, 0.6, 0.75, 0.88, 0.96)
_FIRST_OVERALL_RATE = 0.7
# What earlier sequences have shown counts as this many guesses of a new one.
_INHERITED_TRIALS = 4
_FORGETTING = 0.97
# Until steps of different sizes have shown it, a further row is taken to cost this share of a step.
_FIRST_ROW_SHARE = 0.05
# Steps of one size say nothing about a row, so the last estimate counts as this much variance of sizes.
_LAST_ROW_WEIGHT = 0.1


class Average:
    """A mean that forgets, and that starts from a guess with the weight of so many values."""

    def __init__(self, value: float, weight: float) -> None:
        self.value = value
        self._weight = weight

    def add(self, value: float) -> None:
        self._weight = _FORGETTING * self._weight + 1
        self.value += (value - self.value) / self._weight


class Acceptance:
    """How often a guess is right, given that the guesses before it were."""

    def __init__(self, rates: tuple[float, ...] = _FIRST_RATES, overall: float = _FIRST_OVERALL_RATE) -> None:
        self._rates = [Average(rate, _INHERITED_TRIALS) for rate in rates]
        self.overall = Average(overall, _INHERITED_TRIALS)

    def inherit(self) -> Self:
        return type(self)(tuple(rate.value for rate in self._rates), self.overall.value)

    def of(self, logprob: float) -> float:
        return self._rates[bisect.bisect(_CONFIDENCES, logprob)].value

    def add(self, logprob: float, is_right: bool) -> None:
        self._rates[bisect.bisect(_CONFIDENCES, logprob)].add(is_right)
        self.overall.add(is_right)


class StepTime:
    """The served model's time for a step of decoding, as a line through its recent steps' rows and times."""

    def __init__(self) -> None:
        self._rows = Average(1, 0)
        self._seconds = Average(0, 0)
        self._squares = Average(1, 0)
        self._products = Average(0, 0)
        self._row_share = _FIRST_ROW_SHARE

    @property
    def per_row(self) -> float:
        return self._row_share * self._seconds.value

    def of(self, rows: int) -> float:
        return self._seconds.value + (rows - self._rows.value) * self.per_row

    def add(self, rows: int, seconds: float) -> None:
        self._rows.add(rows)
        self._seconds.add(seconds)
        self._squares.add(rows * rows)
        self._products.add(rows * seconds)
        if self._seconds.value > 0:
            self._row_share = self._fit_row_share()

    def _fit_row_share(self) -> float:
        rows = self._rows.value
        seconds = self._seconds.value
        variance = self._squares.value - rows * rows
        covariance = self._products.value / seconds - rows
        share = (covariance + _LAST_ROW_WEIGHT * self._row_share) / (variance + _LAST_ROW_WEIGHT)
        return min(max(share, 0.01), 1 / rows)
