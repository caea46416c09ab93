"""Whole answers, gathered from their events."""

from dataclasses import dataclass, field
from typing import Any

from elinvar.request.events import Event, FinishReason, Logprob
from elinvar.request.request import Request
from elinvar.sampling.seeds import derived_seed

# With 100 alternatives each, so many scores take about a millisecond to decode.
_SCORES_PER_EVENT = 32


@dataclass(kw_only=True)
class CompletionOutput:
    """One sample. `Event` explains the fields."""

    index: int
    seed: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprob] | None = None
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None

    @property
    def message(self) -> dict[str, Any]:
        """The sample as an assistant's message, to append to the conversation.

        If the chat was given `tools`, it is the message of Chat Completions, with thinking and calls
        apart from the content. Otherwise its content is the whole text.
        """
        return {"role": "assistant", "content": self.text}

    @property
    def tool_calls(self) -> list[dict[str, Any]]:
        """The message's calls, each with an "id" and a "function" that has "name" and "arguments"."""
        return list(self.message.get("tool_calls", ()))

    @property
    def reasoning_content(self) -> str | None:
        """The message's thinking."""
        return self.message.get("reasoning_content")


@dataclass(kw_only=True)
class ParsedOutput(CompletionOutput):
    """A sample of a chat that was given `tools`. Its `text` is still all that the model wrote."""

    parsed_message: dict[str, Any]

    @property
    def message(self) -> dict[str, Any]:
        return self.parsed_message


@dataclass(kw_only=True)
class RequestOutput:
    """A prompt and its `n` samples. Outputs are equal when their answers are."""

    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    prompt_logprobs: list[Logprob] | None = None
    """The prompt's tokens from the second on."""
    num_cached_tokens: int = field(default=0, compare=False)
    fingerprint: str = field(default="", compare=False)
    """Names the weights and the adapter that gave it, and all else that decided it besides its request."""


@dataclass(frozen=True, kw_only=True)
class RerankOutput:
    """One document of a ranking."""

    index: int
    """Its place among the documents as they were given."""
    score: float
    document: str


def empty_output(request: Request, fingerprint: str = "") -> RequestOutput:
    """A request's output before any event."""
    scored = request.params.logprobs is not None
    samples = [
        CompletionOutput(index=index, seed=derived_seed(request.seed, index), logprobs=[] if scored else None)
        for index in range(request.params.n)
    ]
    return RequestOutput(prompt_token_ids=list(request.prompt), outputs=samples, fingerprint=fingerprint)


def ending(request: Request, index: int, reason: FinishReason, detail: str | None = None) -> Event:
    """The last event of a sample that ends without a token or any text."""
    return Event(
        index=index, seed=derived_seed(request.seed, index), finish_reason=reason, stop_reason=detail
    )


def scores_events(scores: list[Logprob], ranks: list[int], are_first: bool) -> list[Event]:
    """A run of a prompt's scores, as events that belong to no sample.

    An empty one comes before the first, since a new worker scores the prompt from its start.
    """
    runs = [slice(start, start + _SCORES_PER_EVENT) for start in range(0, len(scores), _SCORES_PER_EVENT)]
    if are_first:
        runs.insert(0, slice(0))
    return [Event(index=0, seed=0, prompt_logprobs=scores[run], _prompt_ranks=ranks[run]) for run in runs]


def is_scores(event: Event) -> bool:
    """Whether it is one of the `scores_events`, which no user sees."""
    return event.token_id is None and event.finish_reason is None


class ScoreGatherer:
    """Moves a request's `scores_events` onto the first event of each sample, for the Python API."""

    def __init__(self, request: Request) -> None:
        self._scores: list[Logprob] = []
        self._unbegun = set() if request.params.prompt_logprobs is None else set(range(request.params.n))

    def take(self, event: Event) -> Event | None:
        """The event as users see it, if they do."""
        if is_scores(event):
            if not event.prompt_logprobs:
                self._scores = []
            self._scores += event.prompt_logprobs or ()
            return None
        if event.index in self._unbegun and event.finish_reason not in ("error", "cancelled"):
            event.prompt_logprobs = self._scores
        self._unbegun.discard(event.index)
        return event


def as_part(event: Event) -> CompletionOutput:
    """One event, in the form of a whole sample."""
    return CompletionOutput(
        index=event.index,
        seed=event.seed,
        text=event.text,
        token_ids=[] if event.token_id is None else [event.token_id],
        logprobs=[event.logprob] if event.logprob else None,
        finish_reason=event.finish_reason,
        stop_reason=event.stop_reason,
    )


def add_event(output: RequestOutput, event: Event) -> None:
    """Extends the event's sample, in place."""
    sample = output.outputs[event.index]
    if event.index == 0 and not sample.token_ids:
        output.num_cached_tokens = event.cached_tokens
    if event.prompt_logprobs is not None:
        output.prompt_logprobs = event.prompt_logprobs
    sample.text += event.text
    sample.finish_reason = event.finish_reason
    sample.stop_reason = event.stop_reason
    if event.token_id is not None:
        sample.token_ids.append(event.token_id)
    if sample.logprobs is not None and event.logprob is not None:
        sample.logprobs.append(event.logprob)
