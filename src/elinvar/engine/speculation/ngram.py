"""Drafts the next tokens from earlier repeats in the text."""

from weakref import WeakKeyDictionary

from elinvar.engine.sequence import Sequence

_GRAM_SIZES = (4, 2)
_MIN_DRAFT = 2
_MAX_DRAFT = 11
_MAX_REST = 32


class NgramProposer:
    """A `Proposer` that serves the sequences in order, until the budget is spent."""

    def __init__(self) -> None:
        self._drafters: WeakKeyDictionary[Sequence, _Drafter] = WeakKeyDictionary()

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

    def observe(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        self._drafters[sequence].observe(drafted, accepted)


class _Drafter:
    """Finds where one text's ending last occurred, and proposes what followed it there.

    The draft doubles while guesses are right. After a wrong one the drafter rests, for twice as
    long each time, so text that does not repeat costs almost nothing.
    """

    def __init__(self) -> None:
        self._follows: dict[tuple[int, ...], int] = {}
        """The position after each n-gram's last occurrence."""
        self._indexed = 0
        self._length = _MIN_DRAFT
        self._rest = 0
        self._next_rest = 0

    def propose(self, tokens: list[int], limit: int) -> list[int]:
        if self._rest:
            self._rest -= 1
            return []
        for end in range(self._indexed, len(tokens)):
            for size in _GRAM_SIZES:
                if end >= size:
                    self._follows[tuple(tokens[end - size : end])] = end
        self._indexed = len(tokens)
        for size in _GRAM_SIZES:
            if (start := self._follows.get(tuple(tokens[-size:]))) is not None:
                # A match close to the end is a loop, which the draft goes round again.
                loop = tokens[start : start + _MAX_DRAFT]
                return [loop[i % len(loop)] for i in range(min(self._length, limit))]
        return []

    def observe(self, drafted: int, accepted: int) -> None:
        if accepted == drafted:
            self._length = min(2 * self._length + 1, _MAX_DRAFT)
        else:
            self._length = max(_MIN_DRAFT, accepted, self._length // 2)
        if accepted:
            self._next_rest = 0
        else:
            self._rest = self._next_rest
            self._next_rest = min(2 * self._next_rest + 1, _MAX_REST)
