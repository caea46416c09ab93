"""Chooses and builds the job for a request."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from elinvar.engine.jobs.beam_search import BeamSearch
from elinvar.engine.jobs.job import Job
from elinvar.engine.jobs.sample_state import SampleState, Vocabulary
from elinvar.engine.jobs.sampling import Sampling
from elinvar.engine.jobs.scoring import Scoring
from elinvar.engine.scheduling.scheduler import Scheduler
from elinvar.engine.sequence import Sequence
from elinvar.request.request import Request


class Arrival(NamedTuple):
    """A request on its way into the engine."""

    id: int
    request: Request
    submission: int
    sent: Mapping[int, list[int]]
    """The samples to run, each with the tokens that it has sent already."""


@dataclass(frozen=True)
class JobFactory:
    vocabulary: Vocabulary
    scheduler: Scheduler
    prefix_caching: bool

    def is_slow(self, arrival: Arrival) -> bool:
        """Whether `build` may take a second, as it may to compile a grammar."""
        return arrival.request.grammar is not None

    def build(self, arrival: Arrival) -> Job:
        """May raise `GrammarError`. It leaves the scheduler alone, so any thread may call it."""
        answering = self._answering(arrival)
        top_logprobs = arrival.request.params.prompt_logprobs
        if top_logprobs is None:
            return answering
        return Scoring(answering, top_logprobs)

    def _answering(self, arrival: Arrival) -> Job:
        request = arrival.request
        salt = self._salt(arrival)
        samples = (self._sample(arrival, index, salt) for index in arrival.sent)
        first_sequence, first_state = next(samples)
        if request.params.beam_width > 1 and first_state.limit:
            return BeamSearch(request, first_sequence, first_state, self.scheduler)
        return Sampling(request, {first_sequence: first_state, **dict(samples)}, self.scheduler)

    def _sample(self, arrival: Arrival, index: int, salt: bytes) -> tuple[Sequence, SampleState]:
        """One sample's sequence and state, after the tokens that it has sent."""
        prompt = arrival.request.prompt
        state = SampleState(arrival.request, index, self.vocabulary)
        for token in arrival.sent[index]:
            state.accept(token, None)
        sequence = Sequence(
            arrival.id,
            tokens=[*prompt, *arrival.sent[index]],
            prompt_length=len(prompt),
            max_length=len(prompt) + state.limit,
            salt=salt,
            submission=arrival.submission,
        )
        return sequence, state

    def _salt(self, arrival: Arrival) -> bytes:
        # Without the prefix cache, the samples of one request still share their prompt.
        scope = arrival.request.params.cache_salt if self.prefix_caching else arrival.id
        return hashlib.blake2b(repr(scope).encode(), digest_size=32).digest()
