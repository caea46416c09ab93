"""Runs a small model beside the served one, to guess its next tokens.

The drafter has a cache of its own, with a shadow of each sequence. It reads a sequence's tokens only when
it is asked to draft, so it costs nothing while drafting does not pay. Only true tokens are committed:

    tokens   [ committed ........ | backlog | guesses ... ]
                                    one step  a step each, overwritten in the next round
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from elinvar.backend.base import Program, SampleRequest, SampleResult, Span
from elinvar.engine.cache.manager import CacheManager
from elinvar.engine.scheduling.batch import Batch
from elinvar.engine.scheduling.proposer import MAX_DRAFT
from elinvar.engine.sequence import Sequence

MAX_READ = 256
"""The most tokens of one sequence that the drafter reads in a step."""


class DrafterLimits(NamedTuple):
    vocab_size: int
    context: int
    spare_states: Mapping[int, int]
    """For each recurrent cache group, the first of `MAX_DRAFT` blocks that its manager does not know."""


class Drafter:
    """Within a round, call `guess` with all its sequences, and then again with fewer and fewer of them."""

    def __init__(self, program: Program, cache: CacheManager, limits: DrafterLimits) -> None:
        self._program = program
        self._cache = cache
        self._limits = limits
        self._shadows: dict[Sequence, Sequence] = {}
        self._slots: dict[Sequence, int] = {}
        """Each one's place in this round, which decides its spare block of state."""

    def backlog(self, sequence: Sequence) -> int:
        """The tokens that it must read before it can guess."""
        shadow = self._shadow(sequence)
        return (
            shadow.remaining if shadow.tables else shadow.tokens.length - self._cache.estimate_match(shadow)
        )

    def prepare(self, sequence: Sequence) -> bool:
        """Makes room for its tokens and a draft. Returns whether there is any."""
        shadow = self._shadow(sequence)
        length = shadow.tokens.length + MAX_DRAFT
        if length > self._limits.context or not (shadow.tables or self._cache.admit(shadow, spare=0)):
            return False
        for copy in self._cache.take_copies():
            self._program.copy_block(*copy)
        return shadow.remaining > 0 and self._cache.reserve(shadow, length)

    def read(self, sequence: Sequence, count: int) -> None:
        """Reads some of a prepared sequence's backlog, and not all."""
        self._commit({sequence: count}, [])

    def guess(self, drafts: Mapping[Sequence, list[int]]) -> list[SampleResult]:
        """The token after each draft, with its log-probability. The sequences are prepared."""
        requests = [
            self._request(sequence, row, len(draft)) for row, (sequence, draft) in enumerate(drafts.items())
        ]
        if not any(drafts.values()):
            self._slots = {sequence: slot for slot, sequence in enumerate(drafts)}
            return self._commit(
                {sequence: self._shadows[sequence].remaining for sequence in drafts}, requests
            )
        return self._run(
            {sequence: self._guess_span(sequence, draft) for sequence, draft in drafts.items()}, requests
        )

    def observe(self, batch: Batch) -> None:
        """Is shown each of the served model's steps."""

    def forget(self, sequence: Sequence) -> None:
        if shadow := self._shadows.pop(sequence, None):
            self._cache.release(shadow)

    def _shadow(self, sequence: Sequence) -> Sequence:
        if sequence not in self._shadows:
            self._shadows[sequence] = Sequence(
                sequence.request_id,
                sequence.tokens,
                sequence.prompt_length,
                sequence.max_length,
                branch_points=sequence.branch_points,
            )
        return self._shadows[sequence]

    def _commit(self, counts: Mapping[Sequence, int], requests: list[SampleRequest]) -> list[SampleResult]:
        spans = {}
        for sequence, count in counts.items():
            shadow = self._shadows[sequence]
            self._cache.begin(shadow, count)
            tokens = shadow.tokens[shadow.computed : shadow.computed + count]
            spans[sequence] = Span(
                tokens, shadow.computed, int(bool(requests)), shadow.tables, shadow.checkpoints
            )
        results = self._run(spans, requests)
        for sequence, count in counts.items():
            self._cache.commit(self._shadows[sequence], count)
        return results

    def _guess_span(self, sequence: Sequence, draft: list[int]) -> Span:
        """Guesses go on in a spare block of recurrent state, since they may have to be taken back."""
        shadow = self._shadows[sequence]
        tables = list(shadow.tables)
        for group, first in self._limits.spare_states.items():
            spare = first + self._slots[sequence]
            tables[group] = [tables[group][-1] if len(draft) == 1 else spare, spare]
        return Span(draft[-1:], shadow.computed + len(draft) - 1, 1, tables)

    def _run(self, spans: Mapping[Sequence, Span], requests: list[SampleRequest]) -> list[SampleResult]:
        # The served model may have padded its vocabulary further.
        last = self._limits.vocab_size - 1
        known = [span._replace(tokens=[min(token, last) for token in span.tokens]) for span in spans.values()]
        return self._program.step(known, requests)[1]

    def _request(self, sequence: Sequence, row: int, ahead: int) -> SampleRequest:
        """The served model's own settings and noise, so that like logits give the same token.

        Penalties are those of the last true token, and a grammar's mask is known for the first guess only.
        """
        assert sequence.next_sample
        request = sequence.next_sample(row)
        size = self._limits.vocab_size
        request = request._replace(
            position=request.position + ahead, top_logprobs=0, processed_logprobs=False
        )
        if request.allowed is not None:
            request = request._replace(
                allowed=None if ahead else np.resize(request.allowed, -(-size // 32) * 4)
            )
        if request.repeated is not None:
            request = request._replace(repeated=request.repeated[request.repeated < size])
        if request.biased is not None and request.biases is not None:
            is_known = request.biased < size
            request = request._replace(biased=request.biased[is_known], biases=request.biases[is_known])
        return request
