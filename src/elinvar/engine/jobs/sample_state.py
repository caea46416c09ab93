"""One sample's state: the one place that decides its text, and when and why it ends."""

import bisect
import copy
from array import array
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
from numpy.typing import NDArray

from elinvar.backend.base import Ids, SampleRequest
from elinvar.engine.grammars.matcher import Matcher
from elinvar.engine.grammars.pool import GrammarPool
from elinvar.request.events import GRAMMAR_FAILED, Event, FinishReason, Logprob
from elinvar.request.request import Request
from elinvar.sampling.matcher import PackedVocabulary
from elinvar.sampling.rules import NO_IDS, LogitRules, as_ids
from elinvar.sampling.seeds import derived_seed
from elinvar.sampling.thinking import ThinkingMeter
from elinvar.text.detokenizer import Detokenizer
from elinvar.text.stops import StopScanner
from elinvar.text.tokenizer import Tokenizer

# So many are scanned faster than they are bisected.
_FEW_END_IDS = 16


@dataclass(frozen=True)
class Vocabulary:
    """What all samples of one model have in common."""

    tokenizer: Tokenizer
    end_ids: frozenset[int]
    textless_ids: Ids
    max_model_len: int
    grammars: GrammarPool
    size: int

    @classmethod
    def of(cls, tokenizer: Tokenizer, vocab_size: int, max_model_len: int) -> "Vocabulary":
        end_ids = frozenset(token for token in tokenizer.end_ids if 0 <= token < vocab_size)
        textless = as_ids([token for token in range(vocab_size) if tokenizer.piece(token) is None])
        grammars = GrammarPool(partial(PackedVocabulary.of, tokenizer, vocab_size, end_ids))
        return cls(tokenizer, end_ids, textless, max_model_len, grammars, vocab_size)


class SampleState:
    """A sample's penalties, grammar and text: a function of the request and of its tokens so far.

    A request is read once, into the state that all its samples start from. They share what it made of
    the prompt and the settings, and do not keep the request, whose Python objects are far larger.
    """

    __slots__ = (
        "_allowed_ids",
        "_detokenizer",
        "_has_prose",
        "_index",
        "_is_plain",
        "_limit_name",
        "_mask_bytes",
        "_matcher",
        "_min_tokens",
        "_needs_visible_text",
        "_request_seed",
        "_rules",
        "_seed",
        "_shows_end",
        "_stops",
        "_thinking",
        "compiled",
        "end_ids",
        "length",
        "limit",
        "top_logprobs",
    )

    def __init__(self, request: Request, vocabulary: Vocabulary, matcher: Matcher | None) -> None:
        """`matcher` is at the start of the request's grammar."""
        params = request.params
        self.length = 0
        self.top_logprobs = params.logprobs
        self.compiled = matcher.followed if matcher else None
        """With a grammar, nothing may be sampled or forked until this is done."""
        self._index = 0
        self._request_seed = request.seed
        self._seed = request.seed
        self._rules = LogitRules(
            params,
            request.prompt,
            vocabulary.textless_ids,
            request.bad_sequences,
            request.stop_sequences,
            request.counting,
        )
        self._detokenizer = Detokenizer(
            vocabulary.tokenizer, params.skip_special_tokens, request.prompt, request.shown_ids
        )
        self._matcher = matcher
        self._thinking = ThinkingMeter(request.thinking_budget) if request.thinking_budget else None
        self._mask_bytes = -(-vocabulary.size // 32) * 4
        self._allowed_ids = None
        if params.allowed_token_ids:
            self._allowed_ids = _mask_of(as_ids(params.allowed_token_ids), self._mask_bytes)
        self._has_prose = not request.grammar or request.grammar.has_prose
        self._stops = StopScanner(params.stop, params.include_stop_str_in_output)
        self._shows_end = params.include_stop_str_in_output
        model_ends = () if params.ignore_eos else (*vocabulary.end_ids, *request.turn_end_ids)
        self.end_ids = array("i", sorted({*params.stop_token_ids, *model_ends}))
        self._min_tokens = params.min_tokens
        self._needs_visible_text = not request.allow_empty
        self.limit = vocabulary.max_model_len - len(request.prompt)
        """The most tokens in the answer."""
        self._limit_name = "max_model_len"
        if params.max_tokens is not None and params.max_tokens <= self.limit:
            self.limit = params.max_tokens
            self._limit_name = "max_tokens"
        constraints = (matcher, self._thinking, params.allowed_token_ids, params.stop, request.stop_sequences)
        self._is_plain = not any(constraints) and len(self.end_ids) <= _FEW_END_IDS
        """Whether only an end token or the limit can end it, and nothing masks its tokens."""

    @property
    def forbidden(self) -> Ids:
        """The end tokens, while it is too early for them."""
        if not self._may_end or (self._matcher and self._matcher.status.must_end):
            return NO_IDS
        if self._needs_visible_text or self.length < self._min_tokens:
            return np.frombuffer(self.end_ids, np.int32)
        return NO_IDS

    def is_steady(self) -> bool:
        """Whether all its further sample requests differ only in their rows and positions."""
        is_masked = self._matcher or self._thinking or self._allowed_ids is not None
        is_early = self._needs_visible_text or self.length < self._min_tokens
        return not is_masked and not is_early and self._rules.is_steady

    def is_end(self, token: int) -> bool:
        """Whether it would end the sample as an end token."""
        at = bisect.bisect_left(self.end_ids, token)
        return at < len(self.end_ids) and self.end_ids[at] == token and self._may_end

    def sample_request(self, row: int, masked: bool = True) -> SampleRequest:
        """How to sample its next token. Unless `masked`, the `forbidden` tokens stay possible."""
        if self._is_plain and not self._needs_visible_text and self.length >= self._min_tokens:
            return self._rules.sample_request(row, self._seed, NO_IDS, None)
        forbidden = self.forbidden if masked else NO_IDS
        return self._rules.sample_request(row, self._seed, forbidden, self._allowed())

    def fork(self) -> Self:
        other = copy.copy(self)
        other._rules = self._rules.fork()
        other._detokenizer = self._detokenizer.fork()
        other._thinking = copy.copy(self._thinking)
        other._stops = copy.copy(self._stops)
        other._matcher = self._matcher and self._matcher.fork()
        return other

    def for_sample(self, index: int) -> Self:
        other = self.fork()
        other._index = index
        other._seed = derived_seed(self._request_seed, index)
        return other

    def follow(self, token: int) -> Future[None] | None:
        """Shows a token to the grammar, if that needs to see it. `accept` must wait for the future."""
        return self.follow_all([token]) if self._matcher and not self.is_end(token) else None

    def follow_all(self, tokens: list[int]) -> Future[None] | None:
        """The same for several tokens, none of which ends the sample."""
        return self._matcher.follow(tokens) if self._matcher else None

    def accept(self, token: int, logprob: Logprob | None) -> Event:
        self.length += 1
        self._rules.accept(token)
        is_ordinary = self._is_plain and self.length != self.limit and token not in self.end_ids
        if is_ordinary and not self._needs_visible_text:
            # Nearly every token is one of these, and the rest would give it the same event.
            text = self._detokenizer.push(token)
            return Event(index=self._index, seed=self._seed, token_id=token, text=text, logprob=logprob)
        could_end = self._may_end
        is_end = self.is_end(token)
        if self._matcher and not is_end:
            self._matcher.accept()
            if problem := self._matcher.status.problem:
                return self.end("error", GRAMMAR_FAILED + problem)
        # Only its grammar ends formatted text, or an answer could stop and not be valid.
        in_prose = self._has_prose and could_end and self._may_end
        may_stop = in_prose and self.length >= self._min_tokens
        ending = self._ending(token, is_end, may_stop)

        is_shown = not is_end or self._shows_end
        text = self._detokenizer.push(token) if is_shown else ""
        if ending:
            text += self._detokenizer.flush()
        if self._thinking:
            self._thinking.accept(token, text)
        if self._needs_visible_text and any(letter.isprintable() and not letter.isspace() for letter in text):
            self._needs_visible_text = False

        text, stop_string = self._stops.push(text, may_stop)
        event = Event(index=self._index, seed=self._seed, token_id=token, text=text, logprob=logprob)
        if stop_string is not None:
            event.finish_reason = "stop"
            event.stop_reason = stop_string
        elif ending:
            event.text += self._stops.flush()
            event.finish_reason, event.stop_reason = ending
        return event

    def end(self, reason: FinishReason, detail: str | None = None) -> Event:
        """Ends the answer without a token, and releases any text that was held back."""
        text = self._stops.flush() + self._detokenizer.flush()
        return Event(index=self._index, seed=self._seed, text=text, finish_reason=reason, stop_reason=detail)

    def empty_ending(self, index: int, reason: FinishReason, detail: str | None) -> Event:
        """Ends any of the request's samples, without a token or any text."""
        seed = derived_seed(self._request_seed, index)
        return Event(index=index, seed=seed, finish_reason=reason, stop_reason=detail)

    @property
    def _may_end(self) -> bool:
        return not self._matcher or self._matcher.status.may_end

    def _allowed(self) -> NDArray[np.uint8] | None:
        """What the grammar and `allowed_token_ids` allow; of that, the end of the thinking if it is due."""
        mask = self._grammar_mask()
        if self._allowed_ids is not None:
            mask = self._allowed_ids if mask is None else mask[: self._mask_bytes] & self._allowed_ids
        token = self._thinking.forced if self._thinking else None
        if token is None:
            return mask
        forced = np.zeros(self._mask_bytes if mask is None else len(mask), np.uint8)
        forced[token // 8] = 1 << (token % 8)
        return forced if mask is None or (mask & forced).any() else mask

    def _grammar_mask(self) -> NDArray[np.uint8] | None:
        """The grammar's mask, with the request's end tokens wherever the answer may end."""
        if not self._matcher:
            return None
        mask = np.frombuffer(self._matcher.mask, np.uint8)
        if not self._may_end:
            return mask
        return mask | _mask_of(np.frombuffer(self.end_ids, np.int32), len(mask))

    def _ending(
        self, token: int, is_end: bool, may_stop: bool
    ) -> tuple[FinishReason, int | str | None] | None:
        """The finish and stop reasons, if the token just accepted is the last. Stop strings come later."""
        if is_end or (may_stop and self._rules.at_stop_sequence):
            return "stop", token
        if self._matcher and self._matcher.status.must_end:
            return "stop", None
        if self.length == self.limit:
            return "length", self._limit_name
        return None


def _mask_of(ids: Ids, size: int) -> NDArray[np.uint8]:
    """`size` bytes, with a bit set for each of the tokens."""
    is_set = np.zeros(8 * size, bool)
    is_set[ids] = True
    return np.packbits(is_set, bitorder="little")
