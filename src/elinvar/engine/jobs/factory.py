"""Chooses and builds the job for a request."""

import hashlib
import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from elinvar.backend.base import BASE, Floats, Variant
from elinvar.engine.jobs.beam_search import BeamSearch
from elinvar.engine.jobs.job import Job
from elinvar.engine.jobs.pooling import LastTokenPooling
from elinvar.engine.jobs.sample_state import SampleState, Vocabulary
from elinvar.engine.jobs.sampling import Sampling
from elinvar.engine.jobs.scoring import Scoring
from elinvar.engine.scheduling.scheduler import Scheduler
from elinvar.engine.sequence import Sequence
from elinvar.engine.tasks import TaskGroup
from elinvar.engine.tokens import Tokens, owner_of
from elinvar.request.request import Request


class Arrival(NamedTuple):
    """A request on its way into the engine."""

    id: int
    request: Request
    submission: int
    sent: Mapping[int, Collection[int]]
    """The samples to run, each with the tokens that it has sent already."""
    variant: Variant


@dataclass(frozen=True)
class JobFactory:
    vocabulary: Vocabulary
    scheduler: Scheduler
    prefix_caching: bool
    read_pooled: Callable[[], Floats] | None = None
    """For a model that embeds or reranks: gives the last step's output rows."""

    def build(self, arrival: Arrival, tasks: TaskGroup) -> Job:
        """Reads the request once. What each sample needs is left to the job's tasks."""
        if pooling := arrival.request.pooling:
            assert self.read_pooled
            text = Tokens(arrival.request.prompt, self._salt(arrival))
            sequence = Sequence(arrival.id, text, len(text), len(text), arrival.submission)
            return LastTokenPooling(sequence, pooling, self.scheduler, self.read_pooled)
        answering = self._answering(arrival, tasks)
        top_logprobs = arrival.request.params.prompt_logprobs
        if top_logprobs is None:
            return answering
        return Scoring(answering, top_logprobs)

    def _answering(self, arrival: Arrival, tasks: TaskGroup) -> Job:
        request = arrival.request
        matcher = None
        if request.grammar:
            matcher = self.vocabulary.grammars.open(arrival.id, arrival.submission, request.grammar.source)
        start = SampleState(request, self.vocabulary, matcher)
        prompt = Tokens(request.prompt, self._salt(arrival), owner_of(arrival.variant.adapter))

        def sequence(sent: Collection[int]) -> Sequence:
            max_length = len(prompt) + start.limit
            return Sequence(
                arrival.id,
                prompt.fork(sent),
                len(prompt),
                max_length,
                arrival.submission,
                branch_points=request.branch_points,
                has_siblings=request.sequences > 1,
                variant=arrival.variant,
            )

        if request.params.beam_width > 1 and start.limit:
            return BeamSearch(request.params, sequence(()), start, arrival.sent, self.scheduler, tasks)
        indices = {sequence(sent): index for index, sent in arrival.sent.items()}
        return Sampling(indices, start, self.scheduler, tasks)

    def _salt(self, arrival: Arrival) -> bytes:
        # Without the prefix cache, the samples of one request still share their prompt.
        salt = arrival.request.params.cache_salt if self.prefix_caching else str(arrival.id)
        if arrival.variant == BASE:
            return hashlib.blake2b((salt or "").encode(), digest_size=32).digest()
        # With a hash of its own, no `cache_salt` can reach another variant's blocks.
        named = json.dumps([salt or "", *arrival.variant]).encode()
        return hashlib.blake2b(named, digest_size=32, person=b"variant").digest()
