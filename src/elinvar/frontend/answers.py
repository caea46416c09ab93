"""What a server remembers of a request's events. The Python API has `request/outputs.py` instead."""

import io
from array import array
from typing import TypeAlias

import msgspec

from elinvar.frontend.packed import PackedList
from elinvar.request.events import Event, FinishReason, Logprob
from elinvar.request.outputs import CompletionOutput, is_scores
from elinvar.request.request import Request

_LOGPROBS = msgspec.msgpack.Decoder(Logprob)
# A token's id and its text.
_BYTES_PER_TOKEN = 16


class Sample:
    """One sample, with the fields of `CompletionOutput` in little memory."""

    def __init__(self, index: int, has_logprobs: bool) -> None:
        self.index = index
        self.seed = 0
        self.length = 0
        """Its tokens so far, kept or not."""
        self.token_ids = array("i")
        self.logprobs = PackedList(_LOGPROBS) if has_logprobs else None
        self.finish_reason: FinishReason | None = None
        self.stop_reason: int | str | None = None
        self._text = io.StringIO(newline="")

    @property
    def text(self) -> str:
        return self._text.getvalue()

    def count(self, event: Event) -> None:
        self.seed = event.seed
        self.finish_reason = event.finish_reason
        self.stop_reason = event.stop_reason
        if event.token_id is not None:
            self.length += 1

    def keep(self, event: Event) -> int:
        """Stores the event's token, text and log-probabilities, and returns how many bytes that took."""
        self._text.write(event.text)
        if event.token_id is not None:
            self.token_ids.append(event.token_id)
        if self.logprobs is None or event.logprob is None:
            return _BYTES_PER_TOKEN
        before = self.logprobs.nbytes
        self.logprobs.append(event.logprob)
        return _BYTES_PER_TOKEN + self.logprobs.nbytes - before


Part: TypeAlias = Sample | CompletionOutput
"""A whole sample, or one event of it."""


class Answer:
    """One request's samples. Unless it `is_kept`, it only counts them, as a stream should."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.is_kept = False
        self.kept_bytes = 0
        has_logprobs = request.params.logprobs is not None
        self.samples = [Sample(index, has_logprobs) for index in range(request.params.n)]
        self.cached_tokens = 0
        self.prompt_logprobs = PackedList(_LOGPROBS)
        """The prompt's tokens from the second on. They are whole before any sample begins."""
        self.prompt_ranks = array("i")
        """Each of those tokens' place among all, from 1."""
        self._has_begun = False

    def add(self, event: Event) -> None:
        if is_scores(event):
            self._add_scores(event.prompt_logprobs or [], event._prompt_ranks or [])
            return
        self._has_begun = True
        sample = self.samples[event.index]
        if event.index == 0 and not sample.length:
            self.cached_tokens = event.cached_tokens
        sample.count(event)
        if self.is_kept:
            self.kept_bytes += sample.keep(event)

    def forget_prompt_logprobs(self) -> None:
        self.kept_bytes -= self.prompt_logprobs.nbytes
        self.prompt_logprobs = PackedList(_LOGPROBS)
        self.prompt_ranks = array("i")

    def _add_scores(self, scores: list[Logprob], ranks: list[int]) -> None:
        if self._has_begun:
            return  # A new worker is scoring the prompt again.
        if not scores:
            self.forget_prompt_logprobs()
        self.prompt_ranks.extend(ranks)
        before = self.prompt_logprobs.nbytes
        for score in scores:
            self.prompt_logprobs.append(score)
        self.kept_bytes += self.prompt_logprobs.nbytes - before
