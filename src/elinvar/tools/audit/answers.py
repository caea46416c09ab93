"""A server's answers in one form, from either route, streamed or not, and how two of them differ."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from elinvar.tools.openai_client import ServerError


@dataclass
class Answer:
    """One choice of a reply."""

    text: str = ""
    finish_reasons: list[str] = field(default_factory=list)
    tokens: list[str] = field(default_factory=list)
    logprobs: list[float | None] = field(default_factory=list)
    """Empty, like `tokens`, from a server that gives none."""


class _Message(msgspec.Struct):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class _Token(msgspec.Struct):
    token: str
    logprob: float | None = None


class _Logprobs(msgspec.Struct):
    """Some servers use the chat form, `content`, for completions too."""

    content: list[_Token] | None = None
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None


class _Choice(msgspec.Struct):
    index: int = 0
    text: str | None = None
    message: _Message | None = None
    delta: _Message | None = None
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None


class _PromptDetails(msgspec.Struct):
    cached_tokens: int | None = None


class Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None

    @property
    def cached_tokens(self) -> int | None:
        return self.prompt_tokens_details.cached_tokens if self.prompt_tokens_details else None


class _Response(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: Usage | None = None


class Reply:
    """A request's answers and usage, gathered from its response or its chunks."""

    def __init__(self, choices: int) -> None:
        self.answers = [Answer() for _ in range(choices)]
        self.usage = Usage()

    @property
    def answer(self) -> Answer:
        return self.answers[0]

    def add(self, content: Any) -> None:
        """Takes a whole response, or one chunk of a stream."""
        try:
            response = msgspec.convert(content, _Response)
        except msgspec.ValidationError as error:
            raise ServerError(f"the server's answer is not in OpenAI's form: {error}") from error
        self.usage = response.usage or self.usage
        for choice in response.choices or ():
            if not 0 <= choice.index < len(self.answers):
                raise ServerError(f"the server sent choice {choice.index} of {len(self.answers)}")
            _extend(self.answers[choice.index], choice)


def _extend(answer: Answer, choice: _Choice) -> None:
    message = choice.message or choice.delta or _Message(choice.text)
    answer.text += (message.reasoning_content or message.reasoning or "") + (message.content or "")
    if choice.finish_reason:
        answer.finish_reasons.append(choice.finish_reason)
    if given := choice.logprobs:
        listed = zip(given.tokens or (), given.token_logprobs or (), strict=False)
        for token in given.content or [_Token(*pair) for pair in listed]:
            answer.tokens.append(token.token)
            answer.logprobs.append(token.logprob)


@dataclass
class Difference:
    """The first place where an answer departs from the expected one."""

    kind: str
    """A token, a log-probability, a character, a finish reason, a dimension or a score."""
    position: int | None
    expected: object
    found: object
    same_text: bool = False

    def __str__(self) -> str:
        where = self.kind if self.position is None else f"{self.kind} {self.position}"
        note = " (the text is the same)" if self.same_text else ""
        return f"{where} is {self.found!r}, not {self.expected!r}{note}"


def text_difference(expected: Answer, found: Answer) -> Difference | None:
    """The first token that differs, or the first character if the server names no tokens."""
    if expected.text == found.text:
        return None
    if (
        expected.tokens
        and found.tokens
        and (token := _first_difference("token", expected.tokens, found.tokens))
    ):
        return token
    at = common_prefix_length(expected.text, found.text)
    return Difference("the text at character", at, expected.text[at : at + 20], found.text[at : at + 20])


def difference(expected: Answer, found: Answer) -> Difference | None:
    """The first difference in text, finish reason, tokens or log-probabilities.

    Log-probabilities are compared exactly: where they drift, some other prompt's text changes.
    """
    if expected.text != found.text:
        return text_difference(expected, found)
    if expected.finish_reasons != found.finish_reasons:
        return Difference(
            "the finish reason", None, expected.finish_reasons, found.finish_reasons, same_text=True
        )
    if not expected.tokens or not found.tokens:
        return None
    change = _first_difference("token", expected.tokens, found.tokens)
    change = change or _first_difference("the log-probability of token", expected.logprobs, found.logprobs)
    return replace(change, same_text=True) if change else None


def common_prefix_length(one: Sequence[object], other: Sequence[object]) -> int:
    shortest = min(len(one), len(other))
    return next((at for at in range(shortest) if one[at] != other[at]), shortest)


def _first_difference(kind: str, expected: list[Any], found: list[Any]) -> Difference | None:
    if expected == found:
        return None
    at = common_prefix_length(expected, found)
    return Difference(kind, at, [*expected, None][at], [*found, None][at])
