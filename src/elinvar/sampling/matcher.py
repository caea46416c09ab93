"""Follows an answer through its grammar, and says which tokens may come next."""

import copy
import threading
from collections.abc import Collection
from functools import lru_cache
from typing import Self

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from elinvar.sampling.grammar import LIMITS
from elinvar.text.tokenizer import Tokenizer

_KEPT_GRAMMARS = 32


class GrammarError(Exception):
    """The grammar cannot be compiled, or has run into one of llguidance's limits."""


class Matcher:
    """A mask is computed after every token, replayed ones too. What fits the limits depends on
    what the lexer has cached, and this way that is a function of the tokens alone."""

    def __init__(self, inner: LLMatcher, model_ends: Collection[int]) -> None:
        self._inner = inner
        self._model_ends = model_ends
        self._look_ahead()

    def fork(self) -> Self:
        other = copy.copy(self)
        other._inner = self._inner.deep_copy()
        return other

    def accept(self, token: int) -> None:
        self._inner.consume_token(token)
        self._look_ahead()

    def allowed(self, end_ids: Collection[int]) -> NDArray[np.uint8]:
        """`end_ids` take the place of the model's end tokens."""
        mask = np.frombuffer(self._mask, np.uint8).copy()
        for token in self._model_ends:
            mask[token // 8] &= 0xFF ^ 1 << token % 8
        for token in end_ids if self.may_end else ():
            mask[token // 8] |= 1 << token % 8
        return mask

    def _look_ahead(self) -> None:
        inner = self._inner
        self._mask = inner.compute_bitmask()
        # A matcher in error also reads as stopped.
        self.problem = (
            f"the grammar failed: {inner.get_error().partition(chr(10))[0][:300]}"
            if inner.is_error()
            else None
        )
        self.may_end = not self.problem and inner.is_accepting()
        self.must_end = self.may_end and inner.is_stopped()


class Matchers:
    """Compiles grammars for one vocabulary. Any thread may use it."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_ids: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._end_ids = sorted(token for token in end_ids if tokenizer.piece(token) is not None)
        self._vocabulary: LLTokenizer | str | None = None
        self._lock = threading.Lock()
        self._compiled = lru_cache(_KEPT_GRAMMARS)(self._compile)

    def prepare(self) -> LLTokenizer | str:
        """Returns the vocabulary, or why there is none. The first call holds the GIL for up to a
        second, so a server makes it before it serves."""
        with self._lock:
            if self._vocabulary is None:
                # llguidance needs an end token, even for a model that has none.
                spare, size = not self._end_ids, self._tokenizer.size
                self._end_ids = self._end_ids or [size]
                try:
                    self._vocabulary = LLTokenizer(
                        self._tokenizer.to_json(spare), max(self._vocab_size, size + spare), self._end_ids
                    )
                except ValueError as error:
                    self._vocabulary = f"this model's tokenizer cannot be used with grammars: {error}"
            return self._vocabulary

    def start(self, source: str) -> Matcher:
        return self._compiled(source).fork()

    def _compile(self, source: str) -> Matcher:
        if isinstance(vocabulary := self.prepare(), str):
            raise GrammarError(vocabulary)
        matcher = Matcher(LLMatcher(vocabulary, source, log_level=0, limits=LIMITS), self._end_ids)
        if matcher.problem:
            raise GrammarError(matcher.problem)
        return matcher
