"""Puts the messages that clients send into the form that chat templates expect."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

from elinvar.errors import RequestError

Message: TypeAlias = Mapping[str, Any]

_ROLES = ("system", "developer", "user", "assistant", "tool")


def normalize(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """Checks the messages. Every content becomes a string, and `developer` becomes `system`."""
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise RequestError("messages", "must be a list of at least one message")
    normalized = []
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or message.get("role") not in _ROLES:
            raise RequestError(f"messages[{index}].role", f"must be one of {', '.join(_ROLES)}")
        role = "system" if message["role"] == "developer" else message["role"]
        given = {key: value for key, value in message.items() if value is not None}
        content = text_of(message.get("content"), f"messages[{index}].content")
        normalized.append(given | {"role": role, "content": content})
    return normalized


def with_parsed_calls(message: dict[str, Any], field: str) -> dict[str, Any]:
    """Decodes each call's arguments. Clients send JSON text, which a template would encode again."""
    given = message.get("tool_calls") or []
    calls = []
    for call in given if isinstance(given, list) else [given]:
        match call:
            case {"function": {"name": str(name), **rest}}:
                arguments: Any = rest.get("arguments") or {}
                with suppress(TypeError, ValueError, RecursionError):
                    arguments = json.loads(arguments)
                calls.append({**call, "type": "function", "function": {"name": name, "arguments": arguments}})
            case _:
                raise RequestError(field, "must be a list of calls, each with a function's name")
    parsed = {key: value for key, value in message.items() if key != "tool_calls"}
    if calls:
        parsed["tool_calls"] = calls
    return parsed


def with_one_system(messages: Sequence[Message]) -> list[Message]:
    """Merges the system messages into one at the start, for templates that take no other."""
    system = [message["content"] for message in messages if message["role"] == "system"]
    others = [message for message in messages if message["role"] != "system"]
    return [{"role": "system", "content": "\n\n".join(system)}, *others] if system else others


def alternating(messages: Sequence[Message]) -> list[Message]:
    """Merges neighbours of one role, for templates that have no system role or insist on turns."""
    turns: list[dict[str, Any]] = []
    contents: list[list[str]] = []
    for message in with_one_system(messages):
        role = "user" if message["role"] == "system" else message["role"]
        repeats_role = turns and turns[-1]["role"] == role and role != "tool"
        if repeats_role and "tool_calls" not in message and "tool_calls" not in turns[-1]:
            contents[-1].append(message["content"])
        else:
            turns.append({**message, "role": role})
            contents.append([message["content"]])
    return [turn | {"content": "\n\n".join(texts)} for turn, texts in zip(turns, contents, strict=True)]


def text_of(content: object, field: str) -> str:
    """The text of a content that is null, a string, or a list of text parts."""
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
