"""The step: schedule, run the model, sample, and finish. Both fronts run this."""

import bisect
import hashlib
import itertools
import time
from collections import defaultdict
from collections.abc import Mapping
from typing import TypeAlias

from elinvar.backend.base import NOT_FINITE, Program, SampleRequest, SampleResult, Span
from elinvar.engine.arrivals import Arrival, Compiling
from elinvar.engine.jobs.beam_search import BeamSearch
from elinvar.engine.jobs.sample_state import NOTHING_ALLOWED, SampleState, Vocabulary
from elinvar.engine.scheduling.scheduler import ScheduledChunk, Scheduler
from elinvar.engine.sequence import Sequence
from elinvar.engine.speculation.ngram import NgramDrafter
from elinvar.request.events import EngineInfo, Event, FinishReason, Logprob, Stats
from elinvar.request.options import EngineOptions
from elinvar.request.outputs import ending
from elinvar.request.request import Request

Events: TypeAlias = list[tuple[int, Event]]
"""Each event with the id of its request."""

_NUMERICAL_FAULT = "the model computed a value that is not finite, or too large for the KV cache"


class Engine:
    def __init__(
        self,
        program: Program,
        scheduler: Scheduler,
        language: Vocabulary,
        options: EngineOptions,
        info: EngineInfo,
    ) -> None:
        self.info = info
        self.program = program
        self.language = language
        self._scheduler = scheduler
        self._options = options
        self._requests: dict[int, Request] = {}
        self._answers: dict[int, dict[Sequence, SampleState]] = defaultdict(dict)
        self._searches: dict[int, BeamSearch] = {}
        self._compiling = Compiling(language)
        self._events: Events = []

    @property
    def busy(self) -> bool:
        return bool(self._requests)

    @property
    def stats(self) -> Stats:
        return self._scheduler.stats

    def __contains__(self, request_id: int) -> bool:
        return request_id in self._requests

    def add(
        self, request_id: int, request: Request, client: int = 0, sent: Mapping[int, list[int]] | None = None
    ) -> None:
        """`sent` resumes a request: only its samples run, each from the tokens that it has sent."""
        arrival = Arrival(
            request_id, request, client, sent or {index: [] for index in range(request.params.n)}
        )
        self._requests[request_id] = request
        if request.grammar:
            self._compiling.add(arrival)
        else:
            self._admit(arrival, arrival.answers(self.language))

    def _admit(self, arrival: Arrival, answers: list[SampleState]) -> None:
        request_id, request, client, sent = arrival
        params, length = request.params, len(request.prompt)
        # Without the prefix cache, the samples of one request still share their prompt.
        scope = params.cache_salt if self._options.enable_prefix_caching else request_id
        salt = hashlib.blake2b(repr(scope).encode(), digest_size=32).digest()
        scores: list[Logprob] | None = None if params.prompt_logprobs is None else []
        for answer, tokens in zip(answers, sent.values(), strict=True):
            sequence = Sequence(
                request_id, [*request.prompt, *tokens], length, length + answer.limit, salt, client=client
            )
            sequence.prompt_scores = None if tokens else scores
            self._scheduler.add(sequence)
            if params.beam_width > 1 and answer.limit:
                self._searches[request_id] = BeamSearch(request, sequence, answer, self._scheduler)
                return
            sequence.drafter = NgramDrafter() if self._options.speculate else None
            self._answers[request_id][sequence] = answer

    def _turn_away(self, arrival: Arrival, reason: FinishReason, detail: str | None = None) -> None:
        self._events += (
            (arrival.id, ending(arrival.request, index, reason, detail)) for index in arrival.sent
        )
        del self._requests[arrival.id]

    def cancel(self, request_id: int) -> Events:
        if arrival := self._compiling.cancel(request_id):
            self._turn_away(arrival, "cancelled")
        if search := self._searches.get(request_id):
            self._end_search(request_id, search.abort("cancelled"))
        for sequence, answer in list(self._answers.get(request_id, {}).items()):
            self._emit(sequence, answer.end("cancelled"))
        return self._take_events()

    def step(self) -> Events:
        """The engine must be busy."""
        for arrival, answers in self._compiling.finished(wait=not self._answers and not self._searches):
            if isinstance(answers, str):
                self._turn_away(arrival, "error", answers)
            else:
                self._admit(arrival, answers)
        if self._answers or self._searches:
            self._run(self._scheduler.schedule())
        return self._take_events()

    def _run(self, plan: list[ScheduledChunk]) -> None:
        spans = [work.span() for work in plan]
        first_rows = list(itertools.accumulate((span.outputs for span in spans), initial=0))
        # Those that are due a token, each with the row of logits that decides it.
        due = [
            (work, end - len(work.draft) - 1)
            for work, end in zip(plan, first_rows[1:], strict=True)
            if work.count == work.sequence.remaining
            and work.sequence.max_length > work.sequence.prompt_length
        ]
        draws = [self._draw(work.sequence, row) for work, row in due]
        started = time.perf_counter()
        for source, target in self._scheduler.copies:
            self.program.copy_block(0, source, target)
        faults, choices = self.program.step(spans, draws)
        self._scheduler.observe(plan, time.perf_counter() - started)

        failed = _faulty_work(plan, spans, faults) if faults else set()
        for index, (work, span, row) in enumerate(zip(plan, spans, first_rows, strict=False)):
            sequence = work.sequence
            if not sequence.blocks:
                continue  # Its search has just failed.
            if index in failed or (sequence.is_scoring and not self._score_prompt(span, row, sequence)):
                self._fail(sequence, _NUMERICAL_FAULT)
                continue
            self._scheduler.advance(sequence, work.count)
            if not sequence.remaining and sequence.max_length == sequence.prompt_length:
                self._emit(sequence, self._answer(sequence).end("length", "max_tokens"))

        # Where a draft guessed the token, the next row holds exactly the logits that a later step
        # would have computed, so it is drawn from too.
        for depth in itertools.count():
            taken = zip(due, draws, choices, strict=True)
            due = [
                (work, row + 1)
                for (work, row), draw, choice in taken
                if self._take(work, depth, draw, choice)
            ]
            if not due:
                return
            draws = [self._draw(work.sequence, row) for work, row in due]
            choices = self.program.sample(draws)

    def _draw(self, sequence: Sequence, row: int) -> SampleRequest:
        search = self._searches.get(sequence.request_id)
        return search.draw(sequence, row) if search else self._answer(sequence).draw(row)

    def _score_prompt(self, span: Span, row: int, sequence: Sequence) -> bool:
        """Returns whether the logits were finite."""
        scores, top_logprobs = (
            sequence.prompt_scores,
            self._requests[sequence.request_id].params.prompt_logprobs,
        )
        assert scores is not None and top_logprobs is not None
        end = span.position + len(span.tokens)
        draws = [
            SampleRequest(
                row + span.outputs - (end - position),
                sequence.tokens[position + 1],
                top_logprobs=top_logprobs,
            )
            for position in range(len(scores), min(end, sequence.prompt_length - 1))
        ]
        for token, logprob, top in self.program.sample(draws):
            if token == NOT_FINITE:
                return False
            scores.append(Logprob(token, logprob, top))
        return True

    def _take(self, work: ScheduledChunk, depth: int, draw: SampleRequest, choice: SampleResult) -> bool:
        """Gives a sequence its token, and returns whether that was the next of its draft."""
        sequence, (token, logprob, top) = work.sequence, choice
        if not sequence.blocks:
            return False  # It has failed in this step.
        search = self._searches.get(sequence.request_id)
        if token == NOT_FINITE or (token < 0 and not search):
            self._fail(sequence, _NUMERICAL_FAULT if token == NOT_FINITE else NOTHING_ALLOWED)
            return False
        if search:
            if events := search.offer(sequence, top):
                self._end_search(sequence.request_id, events)
            return False
        event = self._answer(sequence).accept(
            token, Logprob(token, logprob, top) if draw.top_logprobs >= 0 else None
        )
        self._emit(sequence, event)
        sequence.tokens.append(token)
        if event.finish_reason is None and depth < len(work.draft) and work.draft[depth] == token:
            self._scheduler.advance(sequence, 1)
            return True
        if work.draft and sequence.drafter:
            sequence.drafter.observe(len(work.draft), depth)
            self.stats.drafted_tokens += len(work.draft)
            self.stats.accepted_drafts += depth
        return False

    def _end_search(self, request_id: int, events: list[Event]) -> None:
        self._events += ((request_id, event) for event in events)
        del self._searches[request_id], self._requests[request_id]

    def _answer(self, sequence: Sequence) -> SampleState:
        return self._answers[sequence.request_id][sequence]

    def _fail(self, sequence: Sequence, cause: str) -> None:
        if search := self._searches.get(sequence.request_id):
            self._end_search(sequence.request_id, search.abort("error", cause))
        else:
            self._emit(sequence, self._answer(sequence).end("error", cause))

    def _emit(self, sequence: Sequence, event: Event) -> None:
        if not sequence.is_streaming and event.finish_reason not in ("error", "cancelled"):
            event.cached_tokens, event.prompt_logprobs = sequence.cached_tokens or 0, sequence.prompt_scores
        self._events.append((sequence.request_id, event))
        if event.finish_reason is not None:
            self._scheduler.remove(sequence, faulty=event.finish_reason == "error")
            del self._answers[sequence.request_id][sequence]
            if not self._answers[sequence.request_id]:
                del self._answers[sequence.request_id], self._requests[sequence.request_id]

    def _take_events(self) -> Events:
        events, self._events = self._events, []
        return events


def _faulty_work(plan: list[ScheduledChunk], spans: list[Span], faults: list[int]) -> set[int]:
    """A fault in a drafted token counts only if that token is accepted, and then its logits show it."""
    starts = list(itertools.accumulate((len(span.tokens) for span in spans), initial=0))
    owners = ((bisect.bisect(starts, fault) - 1, fault) for fault in faults)
    return {owner for owner, fault in owners if fault - starts[owner] < plan[owner].count}
