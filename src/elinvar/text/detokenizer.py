"""Tokens to text, one at a time. The pieces always join to the decoding of all the tokens."""

import codecs
import copy
from collections.abc import Collection, Sequence
from typing import Self

from elinvar.text.tokenizer import Tokenizer

# SentencePiece gives a replacement character for each invalid byte; byte-level tokenizers give
# one for each invalid run, as Python does.
_REPLACE_EACH_BYTE = "elinvar.replace_each_byte"


def _replace_each_byte(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return "\N{REPLACEMENT CHARACTER}" * (error.end - error.start), error.end


codecs.register_error(_REPLACE_EACH_BYTE, _replace_each_byte)


class Detokenizer:
    """Decodes the tokens after `prompt`. The first keeps its leading space if there is text before it."""

    __slots__ = ("_errors", "_incomplete", "_shown", "_skipped", "_strips_next_space", "_tokenizer")

    def __init__(
        self,
        tokenizer: Tokenizer,
        skip_special_tokens: bool,
        prompt: Sequence[int] = (),
        shown: Collection[int] = (),
    ) -> None:
        """`shown` are special tokens that are never skipped."""
        self._tokenizer = tokenizer
        self._skipped = tokenizer.special_ids if skip_special_tokens else frozenset()
        self._shown = shown
        self._strips_next_space = tokenizer.strips_leading_space and not tokenizer.has_text(prompt)
        self._errors = "replace" if tokenizer.byte_level else _REPLACE_EACH_BYTE
        self._incomplete = b""
        """The bytes of a character that has begun. Python's incremental decoder is three times as slow."""

    def fork(self) -> Self:
        return copy.copy(self)

    def push(self, token: int) -> str:
        """The characters that this token completes."""
        if token in self._skipped and token not in self._shown:
            return ""
        data = self._tokenizer.token_bytes(token)
        if self._strips_next_space and data:
            self._strips_next_space = False
            data = data.removeprefix(b" ")
        if not self._incomplete and data.isascii():
            return data.decode()
        data = self._incomplete + data
        text, used = codecs.utf_8_decode(data, self._errors, False)
        self._incomplete = data[used:]
        return text

    def flush(self) -> str:
        """A replacement for a character that the last tokens left incomplete."""
        data = self._incomplete
        self._incomplete = b""
        return data.decode(errors=self._errors)


def decode(tokenizer: Tokenizer, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
    detokenizer = Detokenizer(tokenizer, skip_special_tokens)
    return "".join(map(detokenizer.push, ids)) + detokenizer.flush()
