"""Scores a prompt's tokens, for `prompt_logprobs`."""

from elinvar.backend.base import SampleRequest, SampleResult
from elinvar.engine.jobs.job import Job
from elinvar.engine.scheduling.batch import ScheduledChunk
from elinvar.engine.sequence import Sequence
from elinvar.request.events import Event, FinishReason, Logprob
from elinvar.request.outputs import scores_events


class Scoring:
    """Reads the prompt's logits as the job that answers it runs, and sends the scores as they come.

    Whichever of that job's sequences reaches a position first scores it for all.
    """

    def __init__(self, answering: Job, top_logprobs: int) -> None:
        self._answering = answering
        self._top_logprobs = top_logprobs
        self._scored = 0
        """Score i is for token i + 1."""
        self._scorers = [sequence for sequence in answering.sequences if not sequence.is_streaming]
        self._wanted: dict[Sequence, range] = {}
        self._mark_outputs()

    @property
    def sequences(self) -> list[Sequence]:
        return self._answering.sequences

    @property
    def is_done(self) -> bool:
        return self._answering.is_done

    def wants(self, chunk: ScheduledChunk) -> list[SampleRequest]:
        sequence = chunk.sequence
        if sequence.outputs_from is None:
            return self._answering.wants(chunk)
        positions = range(self._scored, min(chunk.end, sequence.prompt_length - 1))
        self._wanted[sequence] = positions
        requests = [
            SampleRequest(chunk.row(position), sequence.tokens[position + 1], top_logprobs=self._top_logprobs)
            for position in positions
        ]
        return requests + self._answering.wants(chunk)

    def accept(self, chunk: ScheduledChunk, results: list[SampleResult]) -> list[Event]:
        positions = self._wanted.pop(chunk.sequence, range(0))
        # A sibling in the same step may have been first.
        fresh = results[self._scored - positions.start : len(positions)]
        events = []
        if fresh:
            scores = [Logprob(token, logprob, top) for token, logprob, top, _ in fresh]
            events = scores_events(scores, [rank for *_, rank in fresh], are_first=not self._scored)
            self._scored += len(fresh)
            self._mark_outputs()
        return events + self._answering.accept(chunk, results[len(positions) :])

    def fail(self, sequence: Sequence, cause: str) -> list[Event]:
        return self._answering.fail(sequence, cause)

    def abort(self, reason: FinishReason) -> list[Event]:
        return self._answering.abort(reason)

    def _mark_outputs(self) -> None:
        """Tells the scheduler which logits are still needed, so that they do not come from the cache."""
        scored = self._scored
        for sequence in self._scorers:
            sequence.outputs_from = scored if scored < sequence.prompt_length - 1 else None
