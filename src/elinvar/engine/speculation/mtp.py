"""Drafts with the multi-token-prediction head in the served model's own checkpoint.

The head reads each token together with the served model's hidden row of the token before. Such rows exist
only for what this process has computed, so the head's context is the end of that, not the whole sequence.
"""

import os
from collections.abc import Mapping

import numpy as np

from elinvar.backend.base import Floats, Program, SampleRequest, SampleResult, Span
from elinvar.backend.ops.exchanges import Port
from elinvar.engine.cache.manager import CacheManager
from elinvar.engine.scheduling.batch import Batch
from elinvar.engine.scheduling.proposer import MAX_DRAFT
from elinvar.engine.sequence import Sequence
from elinvar.engine.speculation.drafter import Drafter, DrafterLimits
from elinvar.engine.tokens import Tokens

# Rows that wait for the head to read them. With more, it starts anew from the last ones.
_MAX_UNREAD = 1024


class MtpDrafter(Drafter):
    def __init__(
        self, program: Program, cache: CacheManager, limits: DrafterLimits, hidden: Port, head: Port
    ) -> None:
        """`hidden` has the served model's rows after each step. `head` is the head's own port."""
        super().__init__(program, cache, limits)
        self._hidden = hidden
        self._head = head
        self._unread: dict[Sequence, list[Floats]] = {}
        """The rows of a sequence's last computed tokens."""
        self._latest: dict[Sequence, Floats] = {}
        """The head's own row of its last guess, which stands in for the served model's."""

    def backlog(self, sequence: Sequence) -> int:
        return len(self._unread.get(sequence, ()))

    def prepare(self, sequence: Sequence) -> bool:
        if not (unread := self.backlog(sequence)):
            return False
        shadow = self._shadow(sequence)
        for token in sequence.tokens[sequence.tokens.length - (unread - shadow.remaining) :]:
            shadow.tokens.append(token)
        return super().prepare(sequence)

    def observe(self, batch: Batch) -> None:
        first_row = 0
        for chunk, span in zip(batch.chunks, batch.spans, strict=True):
            sequence = chunk.sequence
            has_room = sequence in self._unread or len(self._unread) < MAX_DRAFT
            if sequence.next_sample and sequence.tables and has_room:
                unread = self._unread.setdefault(sequence, [])
                unread.extend(self._hidden.rows[first_row : first_row + chunk.end - chunk.start].copy())
                if len(unread) > _MAX_UNREAD:
                    del unread[:-_MAX_UNREAD]
                    super().forget(sequence)
            first_row += len(span.tokens)

    def forget(self, sequence: Sequence) -> None:
        super().forget(sequence)
        self._unread.pop(sequence, None)

    def _shadow(self, sequence: Sequence) -> Sequence:
        if sequence not in self._shadows:
            # Its blocks depend on more than its tokens, so no other sequence may find them.
            self._shadows[sequence] = Sequence(sequence.request_id, Tokens((), os.urandom(32)), 0, 0)
        return self._shadows[sequence]

    def _run(self, spans: Mapping[Sequence, Span], requests: list[SampleRequest]) -> list[SampleResult]:
        rows = []
        for sequence, span in spans.items():
            if span.position < self._shadows[sequence].tokens.length:
                rows += self._unread[sequence][: len(span.tokens)]
                del self._unread[sequence][: len(span.tokens)]
            else:
                rows.append(self._latest[sequence])
        self._head.rows = np.stack(rows)
        results = super()._run(spans, requests)
        self._latest = dict(zip(spans, self._head.rows, strict=False))
        return results
