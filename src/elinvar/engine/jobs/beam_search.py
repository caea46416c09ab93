"""Beam search, with the rules of Transformers' own.

Each round is a new sequence for each beam, which computes one token and leaves its blocks in the
cache for its children. A search holds nothing between rounds, so it can neither deadlock the
pool nor depend on how its beams were batched.
"""

from dataclasses import dataclass
from decimal import Context, Decimal

from msgspec.structs import replace

from elinvar.backend.base import SampleRequest
from elinvar.engine.jobs.sample_state import NOTHING_ALLOWED, SampleState
from elinvar.engine.scheduling.scheduler import Scheduler
from elinvar.engine.sequence import Sequence
from elinvar.request.events import Event, FinishReason, Logprob
from elinvar.request.outputs import ending
from elinvar.request.request import Request
from elinvar.sampling.seeds import derived_seed


@dataclass(eq=False)
class _Beam:
    answer: SampleState
    score: float
    events: tuple[Event, ...]
    continuations: list[tuple[int, float]] | None = None


class BeamSearch:
    def __init__(self, request: Request, root: Sequence, answer: SampleState, scheduler: Scheduler) -> None:
        self._request = request
        self._width = request.params.beam_width
        self._root = root
        self._scheduler = scheduler
        self._beams = {root: _Beam(answer, 0.0, ())}
        self._finished: list[tuple[float, _Beam]] = []
        # Enough that a full set goes on, even if every beam's best tokens end it.
        self._candidates = max(2, 1 + len(answer.end_ids)) * self._width

    def draw(self, sequence: Sequence, row: int) -> SampleRequest:
        """Forbidden end tokens are dropped afterwards, so that they do not raise the others' scores."""
        answer = self._beams[sequence].answer
        draw = answer.draw(row, masked=False)
        wanted = max(self._candidates + len(answer.forbidden), draw.top_logprobs)
        return draw._replace(
            temperature=draw.temperature or 1.0, top_logprobs=wanted, processed_logprobs=True
        )

    def offer(self, sequence: Sequence, continuations: list[tuple[int, float]]) -> list[Event] | None:
        """Takes one beam's likeliest tokens. Returns all the events once the search is over."""
        self._beams[sequence].continuations = continuations
        self._scheduler.remove(sequence, for_children=True)
        if any(beam.continuations is None for beam in self._beams.values()):
            return None
        parents, self._beams = self._beams, self._next_round()
        for parent in parents:
            if parent.parent_tail:
                self._scheduler.forget_tail(parent.parent_tail)
        if not self._can_improve():
            return [event for index in range(self._request.params.n) for event in self._events_of(index)]
        for child in self._beams:
            self._scheduler.add(child)
        return None

    def abort(self, reason: FinishReason, detail: str | None = None) -> list[Event]:
        for sequence in self._beams:
            self._scheduler.remove(sequence, faulty=reason == "error")
        return [ending(self._request, index, reason, detail) for index in range(self._request.params.n)]

    def _next_round(self) -> dict[Sequence, _Beam]:
        candidates = [
            (beam.score + logprob, sequence, beam, token, logprob)
            for sequence, beam in self._beams.items()
            for token, logprob in beam.continuations or ()
            if token not in beam.answer.forbidden
        ]
        candidates.sort(key=lambda candidate: -candidate[0])  # Stable: ties go to the earlier beam and token.
        top_logprobs = self._request.params.logprobs
        going_on: dict[Sequence, _Beam] = {}
        for rank, (score, sequence, parent, token, logprob) in enumerate(candidates[: self._candidates]):
            answer = parent.answer.fork()
            top = (parent.continuations or [])[:top_logprobs]
            event = answer.accept(token, None if top_logprobs is None else Logprob(token, logprob, top))
            beam = _Beam(answer, score, (*parent.events, event))
            if not event.finish_reason:
                going_on[sequence.child(token)] = beam
                if len(going_on) == self._width:
                    break
            elif rank < self._width and event.finish_reason != "error":
                self._finished.append((self._merit(beam), beam))
        self._finished = sorted(self._finished, key=lambda entry: -entry[0])[: self._width]
        return going_on

    def _can_improve(self) -> bool:
        if not self._beams or len(self._finished) < self._width:
            return bool(self._beams)
        return self._merit(next(iter(self._beams.values()))) > self._finished[-1][0]

    def _merit(self, beam: _Beam) -> float:
        # In decimal, since `pow` differs between machines.
        exact = Context(prec=30)
        divisor = exact.power(len(beam.events), Decimal(self._request.params.length_penalty))
        return float(exact.divide(Decimal(beam.score), divisor))

    def _events_of(self, index: int) -> list[Event]:
        if index >= len(self._finished):
            return [ending(self._request, index, "error", NOTHING_ALLOWED)]
        seed = derived_seed(self._request.seed, index)
        events = [replace(event, index=index, seed=seed) for event in self._finished[index][1].events]
        events[0].cached_tokens, events[0].prompt_logprobs = (
            self._root.cached_tokens or 0,
            self._root.prompt_scores,
        )
        return events
