"""Puts the messages that clients send into the form that chat templates expect."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from elinvar.errors import RequestError

Message: TypeAlias = Mapping[str, Any]

_ROLES = ("system", "developer", "user", "assistant", "tool")


def normalize(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """Every content becomes a string, and `developer` becomes `system`."""
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise RequestError("messages", "must be a list of at least one message")
    normalized = []
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or message.get("role") not in _ROLES:
            raise RequestError(f"messages[{index}].role", f"must be one of {', '.join(_ROLES)}")
        role = "system" if message["role"] == "developer" else message["role"]
        given = {key: value for key, value in message.items() if value is not None}
        normalized.append(
            given | {"role": role, "content": text_of(message.get("content"), f"messages[{index}].content")}
        )
    return normalized


def with_one_system(messages: Sequence[Message]) -> list[Message]:
    """For templates that take a single system message, at the start."""
    system = [message["content"] for message in messages if message["role"] == "system"]
    others = [message for message in messages if message["role"] != "system"]
    return [{"role": "system", "content": "\n\n".join(system)}, *others] if system else others


def alternating(messages: Sequence[Message]) -> list[Message]:
    """For templates that have no system role, or that insist on taking turns."""
    turns: list[dict[str, Any]] = []
    for message in with_one_system(messages):
        role = "user" if message["role"] == "system" else message["role"]
        if turns and turns[-1]["role"] == role != "tool" and "tool_calls" not in {*message, *turns[-1]}:
            turns[-1]["content"] += "\n\n" + message["content"]
        else:
            turns.append({**message, "role": role})
    return list(turns)


def text_of(content: object, field: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        raise RequestError(field, "must be a string or a list of text parts")
    texts = []
    for part in content:
        match part:
            case str(text) | {
                "type": "text" | "input_text" | "output_text" | "reasoning_text" | "summary_text",
                "text": str(text),
            }:
                texts.append(text)
            case {"type": str(kind)} if kind != "text":
                raise RequestError(field, f"has a part of type {kind[:40]!r}; only text is supported")
            case _:
                raise RequestError(field, 'has a part that is not of the form {"type": "text", "text": ...}')
    return "\n".join(texts)
