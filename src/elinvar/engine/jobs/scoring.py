"""Scores a prompt's tokens, for `prompt_logprobs`."""

from elinvar.backend.base import SampleRequest, SampleResult
from elinvar.engine.jobs.job import Job
from elinvar.engine.scheduling.batch import ScheduledChunk
from elinvar.engine.sequence import Sequence
from elinvar.request.events import Event, FinishReason, Logprob


class Scoring:
    """Reads the prompt's logits as the job that answers it runs, and adds the scores to its events.

    Whichever of that job's sequences reaches a position first scores it for all.
    """

    def __init__(self, answering: Job, top_logprobs: int, samples: set[int]) -> None:
        """`samples` are those that have sent nothing yet. The first event of each gets the scores."""
        self._answering = answering
        self._top_logprobs = top_logprobs
        self._unreported = samples
        self._scores: list[Logprob] = []
        """Entry i scores token i + 1."""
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
        positions = range(len(self._scores), min(chunk.end, sequence.prompt_length - 1))
        self._wanted[sequence] = positions
        requests = [
            SampleRequest(chunk.row(position), sequence.tokens[position + 1], top_logprobs=self._top_logprobs)
            for position in positions
        ]
        return requests + self._answering.wants(chunk)

    def accept(self, chunk: ScheduledChunk, results: list[SampleResult]) -> list[Event]:
        positions = self._wanted.pop(chunk.sequence, range(0))
        for position, result in zip(positions, results, strict=False):
            if position == len(self._scores):  # A sibling in the same step may have been first.
                self._scores.append(Logprob(*result))
        if positions:
            self._mark_outputs()
        events = self._answering.accept(chunk, results[len(positions) :])
        for event in events:
            if event.index in self._unreported and event.finish_reason != "error":
                event.prompt_logprobs = self._scores
            self._unreported.discard(event.index)
        return events

    def fail(self, sequence: Sequence, cause: str) -> list[Event]:
        return self._answering.fail(sequence, cause)

    def abort(self, reason: FinishReason) -> list[Event]:
        return self._answering.abort(reason)

    def _mark_outputs(self) -> None:
        """Tells the scheduler which logits are still needed, so that they do not come from the cache."""
        scored = len(self._scores)
        for sequence in self._scorers:
            sequence.outputs_from = scored if scored < sequence.prompt_length - 1 else None
