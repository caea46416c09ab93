"""Guesses the next tokens from earlier repeats. A wrong guess costs time, and never a bit."""

_GRAM_SIZES = (4, 2)
MAX_DRAFT = 11
_MAX_REST = 32


class NgramDrafter:
    """Finds where the text's ending last occurred, and proposes what followed it there.

    The draft doubles while guesses are right. After a wrong one the drafter rests, for twice as
    long each time, so text that does not repeat costs almost nothing.
    """

    def __init__(self) -> None:
        self._follows: dict[tuple[int, ...], int] = {}
        self._indexed = 0
        self._length = 2
        self._rest = self._next_rest = 0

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
                loop = tokens[start : start + MAX_DRAFT]
                return [loop[i % len(loop)] for i in range(min(self._length, limit))]
        return []

    def observe(self, drafted: int, accepted: int) -> None:
        if accepted == drafted:
            self._length = min(2 * self._length + 1, MAX_DRAFT)
        else:
            self._length = max(2, accepted, self._length // 2)
        self._rest = 0 if accepted else self._next_rest
        self._next_rest = 0 if accepted else min(2 * self._next_rest + 1, _MAX_REST)
