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
    """One sample's position in its grammar.

    A mask is computed after every token, replayed ones too. What fits llguidance's limits depends on
    what its lexer has cached, and this way that is a function of the tokens alone.
    """

    def __init__(self, inner: LLMatcher, model_ends: Collection[int]) -> None:
        self._inner = inner
        self._model_ends = model_ends
        self._compute_mask()

    def fork(self) -> Self:
        other = copy.copy(self)
        other._inner = self._inner.deep_copy()
        return other

    def accept(self, token: int) -> None:
        self._inner.consume_token(token)
        self._compute_mask()

    def allowed(self, end_ids: Collection[int]) -> NDArray[np.uint8]:
        """The tokens that may come next, one bit each. `end_ids` replace the model's end tokens."""
        mask = np.frombuffer(self._mask, np.uint8).copy()
        for token in self._model_ends:
            mask[token // 8] &= 0xFF ^ (1 << (token % 8))
        if self.may_end:
            for token in end_ids:
                mask[token // 8] |= 1 << (token % 8)
        return mask

    def _compute_mask(self) -> None:
        inner = self._inner
        self._mask = inner.compute_bitmask()
        # A matcher in error also reads as stopped.
        self.problem: str | None = None
        if inner.is_error():
            first_line = inner.get_error().partition("\n")[0]
            self.problem = f"the grammar failed: {first_line[:300]}"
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
        """Builds llguidance's vocabulary once, and returns it, or the reason why there is none.

        The first call holds the GIL for up to a second, so a server makes it before it serves.
        """
        with self._lock:
            if self._vocabulary is None:
                self._vocabulary = self._build_vocabulary()
            return self._vocabulary

    def start(self, source: str) -> Matcher:
        """A new matcher at the start of a grammar."""
        return self._compiled(source).fork()

    def _build_vocabulary(self) -> LLTokenizer | str:
        size = self._tokenizer.size
        # llguidance needs an end token, even for a model that has none.
        needs_spare = not self._end_ids
        if needs_spare:
            self._end_ids = [size]
            size += 1
        try:
            return LLTokenizer(
                self._tokenizer.to_json(needs_spare), max(self._vocab_size, size), self._end_ids
            )
        except ValueError as error:
            return f"this model's tokenizer cannot be used with grammars: {error}"

    def _compile(self, source: str) -> Matcher:
        if isinstance(vocabulary := self.prepare(), str):
            raise GrammarError(vocabulary)
        matcher = Matcher(LLMatcher(vocabulary, source, log_level=0, limits=LIMITS), self._end_ids)
        if matcher.problem:
            raise GrammarError(matcher.problem)
        return matcher
