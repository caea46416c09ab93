"""Beam search, with the rules of Transformers' own.

Each round is a new sequence for each beam, which computes one token and leaves its blocks in the
cache for its children. A search holds nothing between rounds, so it can neither deadlock the
cache nor depend on how its beams were batched.

The rules consider a width of candidates for each end token, which may be the whole vocabulary. Hardly
any search gets that far. So a beam reads only a few of its next tokens, and runs again if they run out.
"""

import heapq
from collections.abc import Mapping, Sized
from concurrent.futures import Future
from decimal import Context, Decimal
from typing import NamedTuple

from msgspec.structs import replace

from elinvar.backend.base import SampleRequest, SampleResult
from elinvar.engine.grammars.matcher import GrammarError
from elinvar.engine.jobs.beam import Beam, Candidate, Path
from elinvar.engine.jobs.sample_state import SampleState
from elinvar.engine.scheduling.batch import ScheduledChunk
from elinvar.engine.scheduling.scheduler import Scheduler
from elinvar.engine.sequence import Sequence
from elinvar.engine.tasks import Task, TaskGroup
from elinvar.request.events import NOTHING_ALLOWED, Event, FinishReason, Logprob
from elinvar.sampling.params import SamplingParams

# A beam first reads twice the width of next tokens and this many, and then so many times more.
_SPARE_DEPTH = 16
_DEEPENING = 8
# Reading this many takes about as long as an ordinary sequence's step.
_DEPTH_PER_WEIGHT = 2048


class _Finished(NamedTuple):
    merit: float
    path: Path


class _Trial(NamedTuple):
    """A candidate that may become a beam."""

    rank: int
    candidate: Candidate
    token: int


class BeamSearch:
    def __init__(
        self,
        params: SamplingParams,
        root: Sequence,
        start: SampleState,
        sent: Mapping[int, Sized],
        scheduler: Scheduler,
        tasks: TaskGroup,
    ) -> None:
        """`sent` has the answers to give. Any tokens in it are found again, and not sent twice."""
        self._width = params.beam_width
        self._length_penalty = params.length_penalty
        self._root = root
        self._start = start
        self._unreported = {index: len(tokens) for index, tokens in sent.items()}
        self._scheduler = scheduler
        self._tasks = tasks
        self._beams = {root: Beam(root, start, 0.0, None, depth=2 * self._width + _SPARE_DEPTH)}
        self._parents: list[Sequence] = []
        """Those of the round before, whose ends the cache still keeps for their children."""
        self._finished: list[_Finished] = []
        """The best beams that have ended, best first."""
        # Enough that a full set goes on, even if every beam's best tokens end it.
        self._max_candidates = max(2, 1 + len(start.end_ids)) * self._width
        self._uncomputed = 0
        self._computed: Future[None] = Future()
        self._why_too_few = NOTHING_ALLOWED
        tasks.start(self._search())

    @property
    def sequences(self) -> list[Sequence]:
        return list(self._beams)

    @property
    def is_done(self) -> bool:
        return not self._unreported

    def wants(self, chunk: ScheduledChunk) -> list[SampleRequest]:
        if not chunk.reaches_end:
            return []
        beam = self._beams[chunk.sequence]
        # Forbidden end tokens are dropped afterwards, so that they do not raise the others' scores.
        request = beam.state.sample_request(chunk.row(chunk.end - 1), masked=False)
        top_logprobs = max(min(beam.depth, self._full_depth(beam)), request.top_logprobs)
        temperature = request.temperature or 1.0
        return [request._replace(temperature=temperature, top_logprobs=top_logprobs, processed_logprobs=True)]

    def accept(self, chunk: ScheduledChunk, results: list[SampleResult]) -> list[Event]:
        """No event comes until the search is over."""
        if not results:
            return []
        ((_, _, continuations, _),) = results
        beam = self._beams[chunk.sequence]
        beam.read(continuations, may_have_more=beam.depth <= len(continuations) < self._full_depth(beam))
        self._scheduler.remove(chunk.sequence, for_children=True)
        self._uncomputed -= 1
        if not self._uncomputed:
            self._computed.set_result(None)
        return []

    def fail(self, sequence: Sequence, cause: str) -> list[Event]:
        return self.abort("error", cause)

    def abort(self, reason: FinishReason, detail: str | None = None) -> list[Event]:
        for sequence in self._beams:
            self._scheduler.remove(sequence, faulty=reason == "error")
        self._replace_beams([])
        events = [self._start.empty_ending(index, reason, detail) for index in self._unreported]
        self._unreported = {}
        return events

    def _search(self) -> Task:
        try:
            yield self._start.compiled
            while self._can_improve():
                yield self._compute(list(self._beams.values()))
                yield from self._next_round()
        except GrammarError as error:
            self._tasks.emit(self.abort("error", str(error)))
            return
        self._replace_beams([])
        for index in list(self._unreported):
            yield from self._report(index)

    def _replace_beams(self, children: list[Beam]) -> None:
        """Goes on to the next round. The cache keeps the ends of the children's parents, and no others."""
        needed = {child.sequence.parent_tail for child in children}
        earlier = [*self._parents, *self._beams]
        self._parents = []
        for sequence in earlier:
            if sequence.tokens.tail_key in needed:
                self._parents.append(sequence)
            else:
                self._scheduler.forget(sequence)
        self._beams = {child.sequence: child for child in children}

    def _compute(self, beams: list[Beam]) -> Future[None]:
        """Has the model give the beams their next tokens."""
        self._uncomputed = len(beams)
        self._computed = Future()
        for beam in beams:
            beam.sequence.weight = 1 + beam.depth // _DEPTH_PER_WEIGHT
            self._scheduler.add(beam.sequence)
        return self._computed

    def _full_depth(self, beam: Beam) -> int:
        """The most of a beam's next tokens that can matter."""
        return self._max_candidates + len(beam.state.forbidden)

    def _next_round(self) -> Task:
        """Tries candidates, best first, until a full set goes on. Ties go to the earlier beam and token."""
        lists = [beam.candidates() for beam in self._beams.values()]
        children: list[Beam] = []
        trials: list[_Trial] = []
        rank = 0
        for candidate in heapq.merge(*lists, key=lambda candidate: -candidate.score):
            parent = candidate.parent
            if candidate.token is None:
                parent.depth *= _DEEPENING
                yield self._compute([parent])
                continue
            # One that ends counts only if it ranks within the width.
            if rank < self._width or not parent.state.is_end(candidate.token):
                trials.append(_Trial(rank, candidate, candidate.token))
            if len(children) + len(trials) == self._width:
                yield from self._extend(trials, children)
                trials = []
            rank += 1
            all_end = parent.state.length + 1 == parent.state.limit
            if len(children) == self._width or rank == (self._width if all_end else self._max_candidates):
                break
            yield None
        yield from self._extend(trials, children)
        self._replace_beams(children)
        self._finished.sort(key=lambda finished: -finished.merit)
        del self._finished[self._width :]

    def _extend(self, trials: list[_Trial], children: list[Beam]) -> Task:
        """Adds those that go on to `children`. A grammar follows all their tokens together."""
        forks = []
        for trial in trials:
            state = trial.candidate.parent.state.fork()
            forks.append((trial, state, state.follow(trial.token)))
            yield None
        for (rank, (score, parent, _, logprob), token), state, followed in forks:
            yield followed
            event = state.accept(token, None)
            path = Path(event, logprob, parent.top, parent.path)
            if event.finish_reason is None:
                children.append(Beam(parent.sequence.child(token), state, score, path, parent.depth))
            elif event.finish_reason == "error":
                self._why_too_few = str(event.stop_reason)
            elif rank < self._width:
                self._finished.append(_Finished(self._merit(score, state.length), path))

    def _can_improve(self) -> bool:
        if not self._beams:
            return False
        if len(self._finished) < self._width:
            return True
        best_running = next(iter(self._beams.values()))
        return self._merit(best_running.score, best_running.state.length) > self._finished[-1].merit

    def _merit(self, score: float, length: int) -> float:
        """The score after the length penalty. It is in decimal, since `pow` differs between machines."""
        exact = Context(prec=30)
        divisor = exact.power(length, Decimal(self._length_penalty))
        return float(exact.divide(Decimal(score), divisor))

    def _report(self, index: int) -> Task:
        """Sends the events of one answer."""
        ending = self._start.empty_ending(index, "error", self._why_too_few)
        if index >= len(self._finished):
            self._tasks.emit([ending])
        else:
            for path in self._finished[index].path.from_start()[self._unreported[index] :]:
                yield None
                self._tasks.emit([self._event(path, index, ending.seed)])
        del self._unreported[index]

    def _event(self, path: Path, index: int, seed: int) -> Event:
        event = replace(path.event, index=index, seed=seed)
        if self._start.top_logprobs is not None and event.token_id is not None:
            event.logprob = Logprob(event.token_id, path.logprob, path.top.pairs())
        if not path.before:
            event.cached_tokens = self._root.cached_tokens or 0
        return event
