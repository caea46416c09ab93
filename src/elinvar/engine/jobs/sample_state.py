"""One sample's state: the one place that decides its text, and when and why it ends."""

import copy
from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

from elinvar.backend.base import SampleRequest
from elinvar.request.events import Event, FinishReason, Logprob
from elinvar.request.request import Request
from elinvar.sampling.matcher import Matchers
from elinvar.sampling.rules import LogitRules
from elinvar.sampling.seeds import derived_seed
from elinvar.text.detokenizer import Detokenizer
from elinvar.text.stops import StopScanner
from elinvar.text.tokenizer import Tokenizer

NOTHING_ALLOWED = "the sampling settings forbid every token"


@dataclass(frozen=True)
class Vocabulary:
    """What all samples of one model have in common."""

    tokenizer: Tokenizer
    end_ids: frozenset[int]
    textless_ids: tuple[int, ...]
    max_model_len: int
    matchers: Matchers

    @classmethod
    def of(cls, tokenizer: Tokenizer, vocab_size: int, max_model_len: int) -> "Vocabulary":
        end_ids = frozenset(token for token in tokenizer.end_ids if 0 <= token < vocab_size)
        textless = tuple(token for token in range(vocab_size) if tokenizer.piece(token) is None)
        return cls(tokenizer, end_ids, textless, max_model_len, Matchers(tokenizer, vocab_size, end_ids))


class SampleState:
    """A sample's penalties, grammar and text: a function of the request and of its tokens so far."""

    def __init__(self, request: Request, index: int, vocabulary: Vocabulary) -> None:
        """With a grammar this may take a second, and may raise `GrammarError`."""
        params = request.params
        self._params = params
        self.length = 0
        self._index = index
        self._seed = derived_seed(request.seed, index)
        self._rules = LogitRules(
            params,
            self._seed,
            request.prompt,
            vocabulary.textless_ids,
            request.bad_sequences,
            request.counting,
        )
        self._detokenizer = Detokenizer(
            vocabulary.tokenizer, params.skip_special_tokens, request.prompt, request.shown_ids
        )
        self._matcher = vocabulary.matchers.start(request.grammar.source) if request.grammar else None
        self._has_prose = not request.grammar or request.grammar.has_prose
        self._stops = StopScanner(params.stop, params.include_stop_str_in_output)
        self.end_ids = {*params.stop_token_ids, *(() if params.ignore_eos else vocabulary.end_ids)}
        self._stop_sequences = request.stop_sequences
        self._needs_visible_text = not request.allow_empty
        self.limit = vocabulary.max_model_len - len(request.prompt)
        """The most tokens in the answer."""
        self._limit_name = "max_model_len"
        if params.max_tokens is not None and params.max_tokens <= self.limit:
            self.limit = params.max_tokens
            self._limit_name = "max_tokens"

    @property
    def forbidden(self) -> Collection[int]:
        """The end tokens, while it is too early for them."""
        if self._matcher and (self._matcher.must_end or not self._matcher.may_end):
            return ()
        return self.end_ids if self._needs_visible_text or self.length < self._params.min_tokens else ()

    def sample_request(self, row: int, masked: bool = True) -> SampleRequest:
        """How to sample its next token. Unless `masked`, the `forbidden` tokens stay possible."""
        request = self._rules.sample_request(row, self.forbidden if masked else ())
        return request._replace(allowed=self._matcher.allowed(self.end_ids)) if self._matcher else request

    def fork(self) -> Self:
        other = copy.copy(self)
        other._rules = self._rules.fork()
        other._detokenizer = self._detokenizer.fork()
        other._stops = copy.copy(self._stops)
        other._matcher = self._matcher and self._matcher.fork()
        return other

    def accept(self, token: int, logprob: Logprob | None) -> Event:
        self.length += 1
        self._rules.accept(token)
        matcher = self._matcher
        could_end = not matcher or matcher.may_end
        is_end = could_end and token in self.end_ids
        if matcher and not is_end:
            matcher.accept(token)
            if matcher.problem:
                return self.end("error", matcher.problem)
        # Only its grammar ends formatted text, or an answer could stop and not be valid.
        in_prose = self._has_prose and could_end and (not matcher or matcher.may_end)
        may_stop = in_prose and self.length >= self._params.min_tokens
        ending = self._ending(token, is_end, may_stop)

        is_shown = not is_end or self._params.include_stop_str_in_output
        text = self._detokenizer.push(token) if is_shown else ""
        if ending:
            text += self._detokenizer.flush()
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

    def _ending(
        self, token: int, is_end: bool, may_stop: bool
    ) -> tuple[FinishReason, int | str | None] | None:
        """The finish and stop reasons, if the token just accepted is the last. Stop strings come later."""
        if is_end or (may_stop and self._ends_with_stop_sequence()):
            return "stop", token
        if self._matcher and self._matcher.must_end:
            return "stop", None
        if self.length == self.limit:
            return "length", self._limit_name
        return None

    def _ends_with_stop_sequence(self) -> bool:
        return any(self._rules.answer[-len(run) :] == list(run) for run in self._stop_sequences)
