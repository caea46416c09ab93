"""Puts the messages that clients send into the form that chat templates expect."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

from elinvar.errors import RequestError
from elinvar.text.chat.tools import CUSTOM_INPUT

Message: TypeAlias = Mapping[str, Any]

THINKING_KEYS = ("reasoning_content", "reasoning", "thinking")
TEXT_PART_TYPES = ("text", "input_text", "output_text", "reasoning_text", "summary_text")
_ROLES = ("system", "developer", "user", "assistant", "tool")
_BESIDES_CONTENT = {"refusal", "tools", "tool_calls", *THINKING_KEYS}
_ADDRESS_KEYS = {"role", "name", "tool_call_id"}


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
        field = f"messages[{index}].content"
        if "content" not in message and _needs_content(given):
            raise RequestError(field, "is required")
        content = text_of(message.get("content"), field) or text_of(message.get("refusal"), field)
        normalized.append(given | {"role": role, "content": content})
    return normalized


def _needs_content(message: Message) -> bool:
    """Clients that leave out nulls send an empty reply or result so. Other keys may hold misplaced text."""
    if message["role"] == "user":
        return True
    if message.keys() & _BESIDES_CONTENT:
        return False
    return message["role"] not in ("assistant", "tool") or bool(message.keys() - _ADDRESS_KEYS)


def last_question(messages: Sequence[Message]) -> str:
    """The text of the user's last message, of messages that have been checked."""
    asked = (message.get("content") for message in reversed(messages) if message["role"] == "user")
    return text_of(next(asked, None), "messages")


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
            case {"custom": {"name": str(name), "input": str(text)}}:
                function = {"name": name, "arguments": {CUSTOM_INPUT: text}}
                calls.append({"id": call.get("id", ""), "type": "function", "function": function})
            case _:
                raise RequestError(field, "must be a list of calls, each with a function's name")
    parsed = {key: value for key, value in message.items() if key != "tool_calls"}
    if calls:
        parsed["tool_calls"] = calls
    return parsed


def add_thinking(message: dict[str, Any], thinking: str) -> None:
    """Adds one of the blocks of thinking that a protocol gives for a message."""
    earlier = message.get("reasoning_content")
    message["reasoning_content"] = f"{earlier}\n\n{thinking}" if earlier else thinking


def thinking_keys(template: str) -> list[str]:
    """The keys of a message from which a template reads its thinking."""
    return [key for key in THINKING_KEYS if re.search(rf"[.'\"]{key}\b", template)]


def thinking_of(message: Message) -> str | None:
    return next((message[key] for key in THINKING_KEYS if isinstance(message.get(key), str)), None)


def with_thinking_as(message: dict[str, Any], keys: Sequence[str]) -> dict[str, Any]:
    """Copies a message's thinking to the keys that a template reads, if the client used another."""
    thinking = thinking_of(message)
    return message if thinking is None else dict.fromkeys(keys, thinking) | message


def text_of(content: object, field: str) -> str:
    """The text of a content that is null, a string, or a list of text parts."""
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        raise RequestError(field, "must be a string or a list of text parts")
    texts = []
    for part in content:
        match part:
            case str(text) | {"type": "refusal", "refusal": str(text)}:
                texts.append(text)
            case {"type": kind, "text": str(text)} if kind in TEXT_PART_TYPES:
                texts.append(text)
            case {"type": str(kind)} if kind != "text":
                raise RequestError(field, f"has a part of type {kind[:40]!r}; only text is supported")
            case _:
                raise RequestError(field, 'has a part that is not of the form {"type": "text", "text": ...}')
    return "\n".join(texts)
