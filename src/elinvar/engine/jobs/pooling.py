"""Turns a model's pooled row into a request's vector or score."""

import decimal
from collections.abc import Callable

import numpy as np

from elinvar.backend.base import Floats, SampleRequest, SampleResult
from elinvar.engine.scheduling.batch import ScheduledChunk
from elinvar.engine.scheduling.scheduler import Scheduler
from elinvar.engine.sequence import Sequence
from elinvar.request.events import NUMERICAL_FAULT, Event, FinishReason
from elinvar.request.pooling import Pooling

# PyTorch's, which leaves a vector of zeros as it is.
_LEAST_NORM = 1e-12
# Decimal's exponential is correctly rounded. libm's differs between machines.
_DECIMALS = decimal.Context(prec=20, rounding=decimal.ROUND_HALF_EVEN, Emin=-999, Emax=999, traps=[])


def pooled_event(pooling: Pooling, row: Floats) -> Event:
    """The one event of a request whose model has given this row."""
    if not np.isfinite(row).all():
        return unpooled_event("error", NUMERICAL_FAULT)
    values = row[: pooling.dimensions].astype(np.float64)
    if pooling.normalize:
        # A running sum has one order, which `sum` and `dot` do not.
        squares = np.add.accumulate(values * values)[-1]
        values /= max(np.sqrt(squares), _LEAST_NORM)
    if pooling.sigmoid:
        values = np.array([_sigmoid(logit) for logit in values.tolist()])
    return Event(index=0, seed=0, finish_reason="stop", _pooled=values.astype("<f4").tobytes())


def unpooled_event(reason: FinishReason, cause: str | None = None) -> Event:
    return Event(index=0, seed=0, finish_reason=reason, stop_reason=cause)


def _sigmoid(logit: float) -> float:
    decay = _DECIMALS.exp(_DECIMALS.create_decimal_from_float(-logit))
    return 1 / (1 + float(decay))


class LastTokenPooling:
    """The job of a decoder that embeds or reranks. Its text is prefilled and cached as any prompt is."""

    def __init__(
        self, sequence: Sequence, pooling: Pooling, scheduler: Scheduler, read_rows: Callable[[], Floats]
    ) -> None:
        """`read_rows` gives the last step's output rows."""
        self.sequences = [sequence]
        self._pooling = pooling
        self._scheduler = scheduler
        self._read_rows = read_rows
        scheduler.add(sequence)

    @property
    def is_done(self) -> bool:
        return not self.sequences

    def wants(self, chunk: ScheduledChunk) -> list[SampleRequest]:
        return []

    def accept(self, chunk: ScheduledChunk, results: list[SampleResult]) -> list[Event]:
        if not chunk.reaches_end:
            return []
        event = pooled_event(self._pooling, self._read_rows()[chunk.row(chunk.end - 1)])
        event.cached_tokens = chunk.sequence.cached_tokens or 0
        self._scheduler.remove(self.sequences.pop(), faulty=event.finish_reason == "error")
        return [event]

    def fail(self, sequence: Sequence, cause: str) -> list[Event]:
        self._scheduler.remove(self.sequences.pop(), faulty=True)
        return [unpooled_event("error", cause)]

    def abort(self, reason: FinishReason) -> list[Event]:
        self._scheduler.remove(self.sequences.pop())
        return [unpooled_event(reason)]
