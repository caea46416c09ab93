"""The interface between the engine's step and what a request does with its logits."""

from typing import Protocol

from elinvar.backend.base import SampleRequest, SampleResult
from elinvar.engine.scheduling.batch import ScheduledChunk
from elinvar.engine.sequence import Sequence
from elinvar.request.events import Event, FinishReason


class Job(Protocol):
    """One request in the engine.

    It gives its sequences to the scheduler, extends and removes them, and ends each of the request's
    samples with exactly one event. Work that grows with the request belongs in its tasks, which may
    send events too.

    For each chunk, the engine calls `wants` and then `accept`. If the chunk has a draft, it does so
    again for as long as the job wants more of that step's logits.
    """

    @property
    def sequences(self) -> list[Sequence]:
        """Those that it is working on, whether or not the scheduler has them yet."""

    @property
    def is_done(self) -> bool: ...

    def wants(self, chunk: ScheduledChunk) -> list[SampleRequest]:
        """What to read from the chunk's logits. It may be asked before the model runs, or after."""

    def accept(self, chunk: ScheduledChunk, results: list[SampleResult]) -> list[Event]:
        """Takes a result for each thing that it wanted. The logits behind them were finite."""

    def fail(self, sequence: Sequence, cause: str) -> list[Event]:
        """Ends with an error every sample that depends on a sequence."""

    def abort(self, reason: FinishReason) -> list[Event]:
        """Ends every sample."""
