"""Generates a request's samples, each on a sequence of its own."""

from collections.abc import Mapping
from concurrent.futures import Future
from functools import partial

from elinvar.backend.base import ALL_MASKED, SampleRequest, SampleResult
from elinvar.engine.grammars.matcher import GrammarError
from elinvar.engine.jobs.sample_state import SampleState
from elinvar.engine.scheduling.batch import ScheduledChunk
from elinvar.engine.scheduling.scheduler import Scheduler
from elinvar.engine.sequence import Sequence
from elinvar.engine.tasks import Task, TaskGroup
from elinvar.request.events import NOTHING_ALLOWED, Event, FinishReason, Logprob

_REPLAYED_PER_SLICE = 64


class Sampling:
    """With a grammar, a token counts only once the grammar has followed it, since that may end the sample.

    Until then its sequence has nothing to compute, and sits out any step that begins.

    `wants` and `accept` run for every token, so they read fields where others would call properties.
    """

    def __init__(
        self, indices: Mapping[Sequence, int], start: SampleState, scheduler: Scheduler, tasks: TaskGroup
    ) -> None:
        """`indices` has each sample's sequence, with the tokens that it has sent already."""
        self._indices = dict(indices)
        self._start = start
        self._scheduler = scheduler
        self._tasks = tasks
        self._states: dict[Sequence, SampleState] = {}
        """Of the samples that have begun."""
        self._held: set[Sequence] = set()
        """Those whose last token is with their grammar."""
        for sequence in indices:
            tasks.start(self._begin(sequence))

    @property
    def sequences(self) -> list[Sequence]:
        return list(self._indices)

    @property
    def is_done(self) -> bool:
        return not self._indices

    def wants(self, chunk: ScheduledChunk) -> list[SampleRequest]:
        sequence = chunk.sequence
        if chunk.end != sequence.tokens.length or sequence in self._held:
            return []
        state = self._states[sequence]
        return [state.sample_request(chunk.row_offset + chunk.end - 1)] if state.limit else []

    def accept(self, chunk: ScheduledChunk, results: list[SampleResult]) -> list[Event]:
        sequence = chunk.sequence
        if chunk.end != sequence.tokens.length or sequence in self._held:
            return []
        state = self._states[sequence]
        if not state.limit:
            return self._go_on(chunk, state.end("length", "max_tokens"))
        ((token, value, top, _),) = results
        if token == ALL_MASKED:
            return self.fail(sequence, NOTHING_ALLOWED)
        logprob = Logprob(token, value, top) if state.top_logprobs is not None else None
        if state.compiled and (followed := state.follow(token)):
            self._held.add(sequence)
            followed.add_done_callback(partial(self._release, chunk, token, logprob))
            return []
        return self._go_on(chunk, state.accept(token, logprob))

    def fail(self, sequence: Sequence, cause: str) -> list[Event]:
        self._scheduler.remove(sequence, faulty=True)
        return [self._end(sequence, "error", cause)]

    def abort(self, reason: FinishReason) -> list[Event]:
        return [self._end(sequence, reason) for sequence in self.sequences]

    def _begin(self, sequence: Sequence) -> Task:
        """Brings a sample's state up to the tokens that it has sent, and then lets it run."""
        try:
            if self._start.compiled:
                yield self._start.compiled
            state = self._start.for_sample(self._indices[sequence])
            sent = sequence.tokens[sequence.prompt_length :]
            if sent:
                yield state.follow_all(sent)
        except GrammarError as error:
            self._tasks.emit([self._end(sequence, "error", str(error))])
            return
        for first in range(0, len(sent), _REPLAYED_PER_SLICE):
            for token in sent[first : first + _REPLAYED_PER_SLICE]:
                state.accept(token, None)
            yield None
        self._states[sequence] = state
        sequence.next_sample = state.sample_request
        sequence.is_steady = state.is_steady
        self._scheduler.add(sequence)

    def _release(
        self, chunk: ScheduledChunk, token: int, logprob: Logprob | None, followed: Future[None]
    ) -> None:
        """Takes a token that its grammar has followed, in the chunk's own step or in a later one."""
        sequence = chunk.sequence
        if sequence not in self._held:
            return
        self._held.remove(sequence)
        if error := followed.exception():
            self._tasks.emit([self._end(sequence, "error", str(error))])
        else:
            self._tasks.emit(self._go_on(chunk, self._states[sequence].accept(token, logprob)))

    def _go_on(self, chunk: ScheduledChunk, event: Event) -> list[Event]:
        sequence = chunk.sequence
        if sequence.tokens.length <= sequence.prompt_length and event.finish_reason != "error":
            event.cached_tokens = sequence.cached_tokens or 0
        if event.finish_reason is None and event.token_id is not None:
            self._scheduler.append(chunk, event.token_id)
        else:
            self._remove(sequence)
        return [event]

    def _end(self, sequence: Sequence, reason: FinishReason, detail: str | None = None) -> Event:
        state = self._states.get(sequence)
        index = self._indices[sequence]
        self._remove(sequence)
        return state.end(reason, detail) if state else self._start.empty_ending(index, reason, detail)

    def _remove(self, sequence: Sequence) -> None:
        self._scheduler.remove(sequence)
        del self._indices[sequence]
        self._states.pop(sequence, None)
        self._held.discard(sequence)
