"""Tokenizes a long text a slice at a time, with exactly the tokens of the whole.

The tokenizers library needs over 100 bytes for each character. A slice's tokens may be wrong near its
two ends, so neighbours overlap, and are joined in the middle of the overlap if they agree there.
Where they cannot be joined, the first grows.

    first    |-------------------|  margin  | middle |  margin  |
    second                       |  margin  | middle |  margin  |-------------------|

A word is a stretch that the model tokenizes by itself, so a word's start is a safe place for a join.
BPE can also be joined inside a word: tokens are its result if each pair of neighbours is.
"""

import json
import re
import unicodedata
from bisect import bisect_left
from collections.abc import Iterator
from typing import NamedTuple

import tokenizers

SLICE_CHARS = 1 << 16
_MARGIN = 512
"""Also the length of the middle. It is longer than any token."""
_MAX_SHIFT = 32
"""A tokenizer may put a space before a slice, which moves every token in a run of one character."""
_WORDS_AFTER_JOIN = 3
"""A pattern may look past a word's end, so a slice's last words can begin in the wrong place."""

Span = tuple[int, int, int]
"""A token, with where its characters start and stop."""


class _Token(NamedTuple):
    id: int
    start: int
    stop: int
    begins_word: bool


class Slice:
    """The tokens of `text[start:stop]`. Those in `own` are also the whole text's."""

    def __init__(self, encoding: tokenizers.Encoding, text: str, start: int, stop: int) -> None:
        self.start = start
        self.stop = stop
        self.own = slice(0, None)
        self._text = text
        self._ids: list[int] = encoding.ids
        self._offsets: list[tuple[int, int]] = encoding.offsets
        self._words: list[int | None] = encoding.word_ids

    def ids(self) -> list[int]:
        return self._ids[self.own]

    def spans(self) -> Iterator[Span]:
        for index in range(len(self._ids))[self.own]:
            start, stop = self._offsets[index]
            # The special tokens around a text belong to no word, and have no place in it.
            shift = 0 if self._words[index] is None else self.start
            yield self._ids[index], start + shift, stop + shift

    def index_at(self, position: int) -> int:
        """The first token that starts at or after a position in the whole text."""
        end = len(self._words)
        while end and self._words[end - 1] is None:
            end -= 1
        return bisect_left(self._offsets, (position - self.start, 0), hi=end)

    def between(self, start: int, stop: int) -> list[_Token]:
        return [self._token(index) for index in range(self.index_at(start), self.index_at(stop))]

    def _token(self, index: int) -> _Token:
        start, stop = (self.start + offset for offset in self._offsets[index])
        # SentencePiece's tokenizers take a text as one word, but no piece crosses a word's first space.
        is_first_space = self._text[start : start + 1] == " " and not self._text[start - 1].isspace()
        begins_word = is_first_space or self._words[index] != self._words[index - 1]
        return _Token(self._ids[index], start, stop, begins_word)


class Slicer:
    """Slices texts for one tokenizer."""

    def __init__(self, inner: tokenizers.Tokenizer) -> None:
        self._inner = inner
        self._is_bpe = isinstance(inner.model, tokenizers.models.BPE)
        added = inner.get_added_tokens_decoder().values()
        self._strips = any(token.lstrip or token.rstrip for token in added)
        """Some added token swallows any length of whitespace beside it."""
        splitter = json.loads(inner.pre_tokenizer.__getstate__()) if inner.pre_tokenizer else None
        # Where a pattern that tells cases apart ends a word can depend on letters that are far away.
        self._joinable_categories = ("Ll", "N", "S", "C") if "{Lu}" in str(splitter) else tuple("LNPSC")

    def slices(self, text: str, add_special_tokens: bool, enough: int | None = None) -> Iterator[Slice]:
        """Yields slices whose own tokens, in a row, are the text's.

        A slice that cannot be joined and has well over `enough` tokens is the last, and is not exact.
        """

        def encode(start: int, stop: int) -> Slice:
            (encoding,) = self._inner.encode_batch([text[start:stop]], add_special_tokens=add_special_tokens)
            return Slice(encoding, text, start, stop)

        # Runs with other whitespace in them are split by what comes at their far end.
        space_runs = [] if self._strips else _long_runs_of_spaces(text)
        current = encode(0, SLICE_CHARS)
        while current.stop < len(text):
            middle = (current.stop - 2 * _MARGIN, current.stop - _MARGIN)
            tokens = current.between(*middle)
            join = self._join_among(tokens, text, space_runs)
            starts = () if join is None else _starts_after(current)
            start = next((at for at in starts if encode(at, current.stop).between(*middle) == tokens), None)
            following = None if start is None else encode(start, start + SLICE_CHARS)

            if following and join is not None and following.between(*middle) == tokens:
                current.own = slice(current.own.start, current.index_at(middle[0]) + join)
                following.own = slice(following.index_at(middle[0]) + join, None)
                yield current
                current = following
            elif enough is not None and not self._strips and len(current.ids()) > 2 * enough + _MARGIN:
                break
            else:
                own = current.own
                current = encode(current.start, 2 * current.stop - current.start)
                current.own = own
        yield current

    def _join_among(self, tokens: list[_Token], text: str, space_runs: list[range]) -> int | None:
        """The index of a token at which a slice that agrees on all of them can take over."""
        word_starts = [index for index, token in enumerate(tokens) if token.begins_word]
        if len(word_starts) > _WORDS_AFTER_JOIN:
            return word_starts[0]
        if not self._is_bpe or len(tokens) < 2:
            return None
        if any(tokens[0].start in run for run in space_runs):
            return 0
        for index, token in enumerate(tokens[:-1]):
            letter = text[token.start]
            if not letter.isspace() and unicodedata.category(letter).startswith(self._joinable_categories):
                return index
        return None


def _starts_after(current: Slice) -> Iterator[int]:
    """Where the next slice may start, the likeliest place first."""
    earliest = current.stop - 3 * _MARGIN
    tokens = current.between(earliest, earliest + _MARGIN // 2)
    preferred = [token for token in tokens if token.begins_word] or tokens
    start = preferred[0].start if preferred else earliest
    yield start
    for shift in range(1, _MAX_SHIFT):
        yield start + shift
        yield start - shift


def _long_runs_of_spaces(text: str) -> list[range]:
    """Those that touch no other whitespace, and could fill the middle of an overlap."""
    return [range(*run.span()) for run in re.finditer(rf" (?<!\s ) {{{_MARGIN // 2},}}+(?!\s)", text)]
