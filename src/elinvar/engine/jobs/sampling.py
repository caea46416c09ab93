"""Generates a request's samples, each on a sequence of its own."""

from elinvar.backend.base import ALL_MASKED, SampleRequest, SampleResult
from elinvar.engine.jobs.sample_state import NOTHING_ALLOWED, SampleState
from elinvar.engine.scheduling.batch import ScheduledChunk
from elinvar.engine.scheduling.scheduler import Scheduler
from elinvar.engine.sequence import Sequence
from elinvar.request.events import Event, FinishReason, Logprob
from elinvar.request.request import Request


class Sampling:
    def __init__(self, request: Request, states: dict[Sequence, SampleState], scheduler: Scheduler) -> None:
        self._states = states
        self._scheduler = scheduler
        self._has_logprobs = request.params.logprobs is not None
        for sequence in states:
            sequence.may_draft = True

    @property
    def sequences(self) -> list[Sequence]:
        return list(self._states)

    @property
    def is_done(self) -> bool:
        return not self._states

    def wants(self, chunk: ScheduledChunk) -> list[SampleRequest]:
        if not chunk.reaches_end:
            return []
        state = self._states[chunk.sequence]
        return [state.sample_request(chunk.row(chunk.end - 1))] if state.limit else []

    def accept(self, chunk: ScheduledChunk, results: list[SampleResult]) -> list[Event]:
        if not chunk.reaches_end:
            return []
        sequence = chunk.sequence
        state = self._states[sequence]
        if not state.limit:
            event = state.end("length", "max_tokens")
        else:
            ((token, logprob, top),) = results
            if token == ALL_MASKED:
                return self.fail(sequence, NOTHING_ALLOWED)
            event = state.accept(token, Logprob(token, logprob, top) if self._has_logprobs else None)

        if not sequence.is_streaming and event.finish_reason != "error":
            event.cached_tokens = sequence.cached_tokens or 0
        if event.finish_reason is None and event.token_id is not None:
            self._scheduler.append(chunk, event.token_id)
        else:
            self._remove(sequence, faulty=event.finish_reason == "error")
        return [event]

    def fail(self, sequence: Sequence, cause: str) -> list[Event]:
        return [self._remove(sequence, faulty=True).end("error", cause)]

    def abort(self, reason: FinishReason) -> list[Event]:
        return [self._remove(sequence).end(reason) for sequence in self.sequences]

    def _remove(self, sequence: Sequence, faulty: bool = False) -> SampleState:
        self._scheduler.remove(sequence, faulty)
        return self._states.pop(sequence)
