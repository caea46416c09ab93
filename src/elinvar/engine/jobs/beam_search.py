"""Beam search, with the rules of Transformers' own.

Each round is a new sequence for each beam, which computes one token and leaves its blocks in the
cache for its children. A search holds nothing between rounds, so it can neither deadlock the
cache nor depend on how its beams were batched.
"""

from dataclasses import dataclass
from decimal import Context, Decimal
from typing import NamedTuple

from msgspec.structs import replace

from elinvar.backend.base import SampleRequest, SampleResult
from elinvar.engine.jobs.sample_state import NOTHING_ALLOWED, SampleState
from elinvar.engine.scheduling.batch import ScheduledChunk
from elinvar.engine.scheduling.scheduler import Scheduler
from elinvar.engine.sequence import Sequence
from elinvar.request.events import Event, FinishReason, Logprob
from elinvar.request.outputs import ending
from elinvar.request.request import Request
from elinvar.sampling.seeds import derived_seed


@dataclass(eq=False)
class _Beam:
    state: SampleState
    score: float
    """The sum of its tokens' log-probabilities."""
    events: tuple[Event, ...]
    continuations: list[tuple[int, float]] | None = None
    """Its likeliest next tokens with their log-probabilities, once this round has computed them."""


class _Candidate(NamedTuple):
    score: float
    parent: Sequence
    token: int
    logprob: float


class BeamSearch:
    def __init__(self, request: Request, root: Sequence, state: SampleState, scheduler: Scheduler) -> None:
        self._request = request
        self._width = request.params.beam_width
        self._root = root
        self._scheduler = scheduler
        self._beams = {root: _Beam(state, 0.0, ())}
        self._finished: list[tuple[float, _Beam]] = []
        """The best beams that have ended, each after its merit, best first."""
        # Enough that a full set goes on, even if every beam's best tokens end it.
        self._max_candidates = max(2, 1 + len(state.end_ids)) * self._width

    @property
    def sequences(self) -> list[Sequence]:
        return list(self._beams)

    @property
    def is_done(self) -> bool:
        return not self._beams

    def wants(self, chunk: ScheduledChunk) -> list[SampleRequest]:
        if not chunk.reaches_end:
            return []
        state = self._beams[chunk.sequence].state
        # Forbidden end tokens are dropped afterwards, so that they do not raise the others' scores.
        request = state.sample_request(chunk.row(chunk.end - 1), masked=False)
        top_logprobs = max(self._max_candidates + len(state.forbidden), request.top_logprobs)
        temperature = request.temperature or 1.0
        return [request._replace(temperature=temperature, top_logprobs=top_logprobs, processed_logprobs=True)]

    def accept(self, chunk: ScheduledChunk, results: list[SampleResult]) -> list[Event]:
        """All the events come at once, when the search is over."""
        if not results:
            return []
        ((_, _, continuations),) = results
        self._beams[chunk.sequence].continuations = continuations
        self._scheduler.remove(chunk.sequence, for_children=True)
        if any(beam.continuations is None for beam in self._beams.values()):
            return []
        for sequence in self._beams:
            self._scheduler.forget_parent(sequence)
        self._beams = self._next_round()
        if not self._can_improve():
            self._beams = {}
            return [event for index in range(self._request.params.n) for event in self._events_of(index)]
        for child in self._beams:
            self._scheduler.add(child)
        return []

    def fail(self, sequence: Sequence, cause: str) -> list[Event]:
        return self.abort("error", cause)

    def abort(self, reason: FinishReason, detail: str | None = None) -> list[Event]:
        for sequence in self._beams:
            self._scheduler.remove(sequence, faulty=reason == "error")
        self._beams = {}
        return [ending(self._request, index, reason, detail) for index in range(self._request.params.n)]

    def _next_round(self) -> dict[Sequence, _Beam]:
        going_on: dict[Sequence, _Beam] = {}
        for rank, candidate in enumerate(self._best_candidates()):
            beam = self._extend(candidate)
            finish_reason = beam.events[-1].finish_reason
            if finish_reason is None:
                going_on[candidate.parent.child(candidate.token)] = beam
                if len(going_on) == self._width:
                    break
            elif rank < self._width and finish_reason != "error":
                self._finished.append((self._merit(beam), beam))
        self._finished.sort(key=lambda entry: -entry[0])
        del self._finished[self._width :]
        return going_on

    def _best_candidates(self) -> list[_Candidate]:
        candidates = [
            _Candidate(beam.score + logprob, sequence, token, logprob)
            for sequence, beam in self._beams.items()
            for token, logprob in beam.continuations or ()
            if token not in beam.state.forbidden
        ]
        candidates.sort(key=lambda candidate: -candidate.score)  # Ties go to the earlier beam and token.
        return candidates[: self._max_candidates]

    def _extend(self, candidate: _Candidate) -> _Beam:
        parent = self._beams[candidate.parent]
        logprob = None
        if (top_logprobs := self._request.params.logprobs) is not None:
            logprob = Logprob(candidate.token, candidate.logprob, (parent.continuations or [])[:top_logprobs])
        state = parent.state.fork()
        event = state.accept(candidate.token, logprob)
        return _Beam(state, candidate.score, (*parent.events, event))

    def _can_improve(self) -> bool:
        if not self._beams:
            return False
        if len(self._finished) < self._width:
            return True
        best_running = next(iter(self._beams.values()))
        worst_merit, _ = self._finished[-1]
        return self._merit(best_running) > worst_merit

    def _merit(self, beam: _Beam) -> float:
        """The score after the length penalty. It is in decimal, since `pow` differs between machines."""
        exact = Context(prec=30)
        divisor = exact.power(len(beam.events), Decimal(self._request.params.length_penalty))
        return float(exact.divide(Decimal(beam.score), divisor))

    def _events_of(self, index: int) -> list[Event]:
        if index >= len(self._finished):
            return [ending(self._request, index, "error", NOTHING_ALLOWED)]
        _, beam = self._finished[index]
        seed = derived_seed(self._request.seed, index)
        events = [replace(event, index=index, seed=seed) for event in beam.events]
        events[0].cached_tokens = self._root.cached_tokens or 0
        return events
