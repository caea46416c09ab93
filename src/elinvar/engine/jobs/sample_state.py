"""One sample's answer: the one place that decides its text, and when and why it ends."""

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
    """What all answers of one model have in common."""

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
    """Its state is a function of the request and of the tokens accepted so far."""

    def __init__(self, request: Request, index: int, language: Vocabulary) -> None:
        """With a grammar this may take a second, and may raise `GrammarError`."""
        params = self._params = request.params
        self.length = 0
        self._index = index
        self._seed = derived_seed(request.seed, index)
        self._rules = LogitRules(
            params, self._seed, request.prompt, language.textless_ids, request.bad_sequences, request.counting
        )
        self._detokenizer = Detokenizer(
            language.tokenizer, params.skip_special_tokens, request.prompt, request.shown_ids
        )
        self._matcher = language.matchers.start(request.grammar.source) if request.grammar else None
        self._has_prose = not request.grammar or request.grammar.has_prose
        self._stops = StopScanner(params.stop, params.include_stop_str_in_output)
        self.end_ids = {*params.stop_token_ids, *(() if params.ignore_eos else language.end_ids)}
        self._stop_sequences = request.stop_sequences
        self._needs_visible_text = not request.allow_empty
        self.limit = language.max_model_len - len(request.prompt)
        self._limit_name = "max_model_len"
        if params.max_tokens is not None and params.max_tokens <= self.limit:
            self.limit, self._limit_name = params.max_tokens, "max_tokens"

    @property
    def forbidden(self) -> Collection[int]:
        """The end tokens, while it is too early for them."""
        if self._matcher and (self._matcher.must_end or not self._matcher.may_end):
            return ()
        return self.end_ids if self._needs_visible_text or self.length < self._params.min_tokens else ()

    def draw(self, row: int, masked: bool = True) -> SampleRequest:
        draw = self._rules.draw(row, self.forbidden if masked else ())
        return draw._replace(allowed=self._matcher.allowed(self.end_ids)) if self._matcher else draw

    def fork(self) -> Self:
        other = copy.copy(self)
        other._rules, other._detokenizer, other._stops = (
            self._rules.fork(),
            self._detokenizer.fork(),
            copy.copy(self._stops),
        )
        other._matcher = self._matcher and self._matcher.fork()
        return other

    def accept(self, token: int, logprob: Logprob | None) -> Event:
        self.length += 1
        self._rules.accept(token)
        matcher, could_end = self._matcher, not self._matcher or self._matcher.may_end
        is_end = could_end and token in self.end_ids
        if matcher and not is_end:
            matcher.accept(token)
            if matcher.problem:
                return self.end("error", matcher.problem)
        # Only its grammar ends formatted text, or an answer could stop and not be valid.
        in_prose = self._has_prose and could_end and (not matcher or matcher.may_end)
        armed = in_prose and self.length >= self._params.min_tokens
        is_complete = not is_end and matcher is not None and matcher.must_end
        is_stop = is_end or (
            armed and any(self._rules.answer[-len(run) :] == list(run) for run in self._stop_sequences)
        )
        is_last = is_stop or is_complete or self.length == self.limit
        text = "" if is_end and not self._params.include_stop_str_in_output else self._detokenizer.push(token)
        if is_last:
            text += self._detokenizer.flush()
        if self._needs_visible_text and any(letter.isprintable() and not letter.isspace() for letter in text):
            self._needs_visible_text = False

        text, stop = self._stops.push(text, armed)
        event = Event(index=self._index, seed=self._seed, token_id=token, text=text, logprob=logprob)
        if stop is not None:
            event.finish_reason, event.stop_reason = "stop", stop
        elif is_last:
            event.text += self._stops.flush()
            event.finish_reason, event.stop_reason = (
                ("stop", token)
                if is_stop
                else ("stop", None)
                if is_complete
                else ("length", self._limit_name)
            )
        return event

    def end(self, reason: FinishReason, detail: str | None = None) -> Event:
        """Ends the answer without a token, and releases any text that was held back."""
        text = self._stops.flush() + self._detokenizer.flush()
        return Event(index=self._index, seed=self._seed, text=text, finish_reason=reason, stop_reason=detail)
