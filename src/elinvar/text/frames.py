"""The special tokens that a tokenizer puts around a text or a pair, and how what is inside is truncated."""

from typing import Literal, NamedTuple, Self, TypeAlias, TypeVar

from elinvar.text.tokenizer import Tokenizer

Side: TypeAlias = Literal["left", "right"]
"""Where tokens are dropped: "right" keeps a text's start."""

_T = TypeVar("_T")


class Frame(NamedTuple):
    """before, the first text, between, the second text, after"""

    before: tuple[int, ...] = ()
    between: tuple[int, ...] = ()
    after: tuple[int, ...] = ()
    second_type_at: int | None = None
    """Where the second token type begins, counted from the first text's end."""

    @classmethod
    def of_text(cls, tokenizer: Tokenizer) -> Self:
        encoding = tokenizer.inner.encode("a")
        start, stop = _extent(encoding.sequence_ids, 0)
        return cls(before=tuple(encoding.ids[:start]), after=tuple(encoding.ids[stop:]))

    @classmethod
    def of_pair(cls, tokenizer: Tokenizer) -> Self:
        encoding = tokenizer.inner.encode("a", "a")
        first_start, first_stop = _extent(encoding.sequence_ids, 0)
        second_start, second_stop = _extent(encoding.sequence_ids, 1)
        return cls(
            before=tuple(encoding.ids[:first_start]),
            between=tuple(encoding.ids[first_stop:second_start]),
            after=tuple(encoding.ids[second_stop:]),
            second_type_at=encoding.type_ids.index(1) - first_stop if 1 in encoding.type_ids else None,
        )

    @property
    def size(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)


def _extent(sequence_ids: list[int | None], sequence: int) -> tuple[int, int]:
    start = sequence_ids.index(sequence)
    return start, start + sequence_ids.count(sequence)


def truncated(tokens: list[_T], count: int, side: Side) -> list[_T]:
    """At most `count` of the tokens."""
    return tokens[:count] if side == "right" else tokens[max(0, len(tokens) - count) :]


def longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """The lengths that two texts keep, if the longer loses a token until both fit."""
    if first > second:
        second, first = longest_first(second, first, room)
        return first, second
    first = min(first, room // 2)
    return first, min(second, room - first)
