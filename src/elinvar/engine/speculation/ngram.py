"""Drafts the next tokens from earlier repeats in the text."""

import numpy as np

from elinvar.backend.base import Ids
from elinvar.engine.scheduling.batch import Batch
from elinvar.engine.scheduling.proposer import MAX_DRAFT
from elinvar.engine.sequence import Sequence
from elinvar.engine.tokens import Tokens

_SHORT_GRAM = 2
_LONG_GRAM = 4
_MIN_DRAFT = 2
_MAX_REST = 32


class NgramProposer:
    """A `Proposer` that serves the sequences in order, until the budget is spent."""

    def __init__(self) -> None:
        self._drafters: dict[Sequence, _Drafter] = {}

    def propose(self, sequences: list[Sequence], budget: int) -> list[list[int]]:
        drafts = []
        for sequence in sequences:
            if sequence not in self._drafters:
                self._drafters[sequence] = _Drafter()
            limit = min(budget, sequence.max_length - len(sequence.tokens) - 1)
            draft = self._drafters[sequence].propose(sequence.tokens, limit) if limit > 0 else []
            drafts.append(draft)
            budget -= len(draft)
        return drafts

    def observe(self, batch: Batch, seconds: float) -> None:
        for chunk in batch.chunks:
            if chunk.draft and chunk.sequence in self._drafters:
                self._drafters[chunk.sequence].observe(len(chunk.draft), chunk.accepted)

    def forget(self, sequence: Sequence) -> None:
        self._drafters.pop(sequence, None)


class _Drafter:
    """Finds where one text's ending last occurred, and proposes what followed it there.

    The draft doubles while guesses are right. After a wrong one the drafter rests, for twice as
    long each time, so text that does not repeat costs almost nothing.
    """

    def __init__(self) -> None:
        self._length = _MIN_DRAFT
        self._rest = 0
        self._next_rest = 0

    def propose(self, tokens: Tokens, limit: int) -> list[int]:
        if self._rest:
            self._rest -= 1
            return []
        start = _after_last_occurrence(tokens.as_ids())
        if start is None:
            return []
        # A match close to the end is a loop, which the draft goes round again.
        loop = tokens[start : start + MAX_DRAFT]
        return [loop[i % len(loop)] for i in range(min(self._length, limit))]

    def observe(self, drafted: int, accepted: int) -> None:
        if accepted == drafted:
            self._length = min(2 * self._length + 1, MAX_DRAFT)
        else:
            self._length = max(_MIN_DRAFT, accepted, self._length // 2)
        if accepted:
            self._next_rest = 0
        else:
            self._rest = self._next_rest
            self._next_rest = min(2 * self._next_rest + 1, _MAX_REST)


def _after_last_occurrence(tokens: Ids) -> int | None:
    """The position after the last earlier occurrence of the text's long ending, or else of its short one.

    Scanning the text takes far less time than attending to it, so there is no index to build and keep.
    """
    found = None
    follows = np.flatnonzero(tokens[:-1] == tokens[-1]) + 1
    for size in range(2, min(_LONG_GRAM, len(tokens)) + 1):
        follows = follows[follows >= size]
        follows = follows[tokens[follows - size] == tokens[-size]]
        if not len(follows):
            break
        if size in (_SHORT_GRAM, _LONG_GRAM):
            found = int(follows[-1])
    return found
