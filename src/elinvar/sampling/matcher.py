"""Follows answers through their grammars with llguidance. This runs in sandbox processes only."""

import os
import resource
import time
import zlib
from functools import lru_cache
from typing import NamedTuple

import msgspec
from llguidance import LLMatcher, LLTokenizer

from elinvar.text.chat.lark import LIMITS
from elinvar.text.tokenizer import Tokenizer

_KEPT_GRAMMARS = 8
# A call returns what it has after this much CPU time, so that other requests get their turn.
_CALL_SECONDS = 0.05
_SLOW_NICENESS = 5


class PackedVocabulary(NamedTuple):
    """What llguidance needs to know of a model."""

    compressed_json: bytes
    size: int
    end_ids: list[int]

    @classmethod
    def of(cls, tokenizer: Tokenizer, vocab_size: int, end_ids: frozenset[int]) -> "PackedVocabulary":
        size = tokenizer.size
        usable_ends = sorted(token for token in end_ids if tokenizer.piece(token) is not None)
        # llguidance needs an end token, even for a model that has none.
        needs_spare = not usable_ends
        if needs_spare:
            usable_ends = [size]
            size += 1
        compressed = zlib.compress(tokenizer.to_json(needs_spare).encode(), level=1)
        return cls(compressed, max(vocab_size, size), usable_ends)


class _Message(msgspec.Struct, array_like=True, frozen=True):
    """Crosses as MessagePack. For each token that is far quicker than a pickle, which names its classes."""


class Status(_Message, frozen=True):
    """Where an answer stands in its grammar."""

    may_end: bool = False
    must_end: bool = False
    problem: str | None = None
    """The grammar cannot be compiled, or has run into one of llguidance's limits."""


class Order(_Message, frozen=True):
    """Asks for a matcher to consume tokens."""

    matcher_id: int
    origin: str | int | None
    """For a new matcher, its grammar's source, or the id of the matcher to copy."""
    tokens: list[int]


class Call(_Message, frozen=True):
    dropped_ids: list[int]
    """Of matchers that are needed no more."""
    orders: list[Order]


class Progress(_Message, frozen=True):
    """How far an order has got."""

    statuses: list[Status]
    """Before the first token, and after each that was consumed."""
    mask: bytes
    """The tokens that may come next, one bit each. The model's end tokens are left out."""
    slowest_token: float
    """In CPU seconds."""


class Reply(_Message, frozen=True):
    progress: list[Progress]
    """Of the first orders. The last of those may be unfinished."""
    touched_bytes: int
    """About how much memory the process has used so far."""


_call_decoder = msgspec.msgpack.Decoder(Call)


class MatcherHost:
    """A sandbox's state: llguidance's vocabulary, and in each process its matchers by id.

    A mask is computed after every token, replayed ones too. What fits llguidance's limits depends on
    what its lexer has cached, and this way that is a function of the tokens alone.
    """

    def __init__(self, vocabulary: PackedVocabulary) -> None:
        self._end_ids = vocabulary.end_ids
        self._matchers: dict[int, LLMatcher] = {}
        self._compiled = lru_cache(_KEPT_GRAMMARS)(self._compile)
        self._clock = 0.0
        self._problem: str | None = None
        try:
            text = zlib.decompress(vocabulary.compressed_json).decode()
            self._vocabulary = LLTokenizer(text, vocabulary.size, vocabulary.end_ids)
        except ValueError as error:
            self._problem = f"this model's tokenizer cannot be used with grammars: {error}"

    def lower_priority(self) -> None:
        """Lets the model's threads have a core that they share with this process."""
        os.nice(_SLOW_NICENESS)

    def advance(self, encoded_call: bytes) -> bytes:
        """Answers a `Call` with a `Reply`."""
        call = _call_decoder.decode(encoded_call)
        for matcher_id in call.dropped_ids:
            self._matchers.pop(matcher_id, None)
        self._clock = time.thread_time()
        deadline = self._clock + _CALL_SECONDS
        progress = []
        for order in call.orders:
            progress.append(self._carry_out(order, deadline))
            if self._clock > deadline:
                break
        touched_pages = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        return msgspec.msgpack.encode(Reply(progress, touched_pages * resource.getpagesize()))

    def _lap(self) -> float:
        """The CPU time since the last lap."""
        before = self._clock
        self._clock = time.thread_time()
        return self._clock - before

    def _carry_out(self, order: Order, deadline: float) -> Progress:
        if self._problem:
            return Progress([Status(problem=self._problem)], b"", 0)
        mask = b""
        if isinstance(order.origin, str):
            start, mask = self._compiled(order.origin)
            self._matchers[order.matcher_id] = start.deep_copy()
            self._lap()
        elif order.origin is not None:
            self._matchers[order.matcher_id] = self._matchers[order.origin].deep_copy()
        matcher = self._matchers[order.matcher_id]
        statuses = [_status(matcher)]
        slowest = 0.0
        for token in order.tokens:
            matcher.consume_token(token)
            mask = matcher.compute_bitmask()
            statuses.append(_status(matcher))
            slowest = max(slowest, self._lap())
            if self._clock > deadline:
                break
        return Progress(statuses, self._without_end_ids(mask), slowest)

    def _compile(self, source: str) -> tuple[LLMatcher, bytes]:
        matcher = LLMatcher(self._vocabulary, source, log_level=0, limits=LIMITS)
        return matcher, matcher.compute_bitmask()

    def _without_end_ids(self, mask: bytes) -> bytes:
        edited = bytearray(mask)
        for token in self._end_ids:
            edited[token // 8] &= 0xFF ^ (1 << (token % 8))
        return bytes(edited)


def _status(matcher: LLMatcher) -> Status:
    # A matcher in error also reads as stopped.
    if matcher.is_error():
        return Status(problem=matcher.get_error().partition("\n")[0][:300])
    may_end = matcher.is_accepting()
    return Status(may_end, may_end and matcher.is_stopped())
