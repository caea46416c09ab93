"""Fits tools, earlier calls and their results to what a chat template can render."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from elinvar.errors import RequestError
from elinvar.text.chat.tools import LLAMA3, MISTRAL, MISTRAL_ARGS, CallFormat, Tool

_INSTRUCTIONS = """You can call these functions:
{functions}

To call one, write its name and its arguments as JSON, in this form:
<tool_call>
{{"name": "the function's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>
Its result will come back to you in <tool_response> tags."""


def for_template(
    messages: list[dict[str, Any]], form: CallFormat | None, tools: Sequence[Tool]
) -> list[dict[str, Any]]:
    """Without a native `form`, it all becomes plain text, with calls in the Hermes format."""
    messages = [_with_parsed_calls(message, index) for index, message in enumerate(messages)]
    if form is None:
        return _as_text(messages, tools)
    if form is LLAMA3:  # Its template takes one call to a message.
        return [
            split
            for message in messages
            for split in [message | {"tool_calls": [call]} for call in message.get("tool_calls", ())]
            or [message]
        ]
    return [_with_short_ids(message) for message in messages] if form in (MISTRAL, MISTRAL_ARGS) else messages


def _with_parsed_calls(message: dict[str, Any], index: int) -> dict[str, Any]:
    """Clients send arguments as JSON text, which templates would encode a second time."""
    calls, given = [], message.get("tool_calls") or []
    for call in given if isinstance(given, list) else [given]:
        match call:
            case {"function": {"name": str(name), **rest}}:
                arguments: Any = rest.get("arguments") or {}
                with suppress(TypeError, ValueError, RecursionError):
                    arguments = json.loads(arguments)
                calls.append(call | {"type": "function", "function": {"name": name, "arguments": arguments}})
            case _:
                raise RequestError(
                    f"messages[{index}].tool_calls", "must be a list of calls, each with a function's name"
                )
    return {key: value for key, value in message.items() if key != "tool_calls"} | (
        {"tool_calls": calls} if calls else {}
    )


def _with_short_ids(message: dict[str, Any]) -> dict[str, Any]:
    """Mistral's templates insist on nine letters and digits."""

    def short(given: object) -> str:
        return hashlib.sha256(repr(given).encode()).hexdigest()[:9]

    if "tool_calls" in message:
        return message | {
            "tool_calls": [call | {"id": short(call.get("id"))} for call in message["tool_calls"]]
        }
    return (
        message | {"tool_call_id": short(message.get("tool_call_id"))}
        if message["role"] == "tool"
        else message
    )


def _as_text(messages: list[dict[str, Any]], tools: Sequence[Tool]) -> list[dict[str, Any]]:
    plain: list[dict[str, Any]] = []
    for before, message in zip([{"role": None}, *messages], messages, strict=False):
        if message["role"] == "tool":
            earlier = plain.pop()["content"] + "\n" if before["role"] == "tool" else ""
            plain.append(
                {
                    "role": "user",
                    "content": f"{earlier}<tool_response>\n{message['content']}\n</tool_response>",
                }
            )
        elif "tool_calls" in message:
            plain.append({"role": message["role"], "content": "\n".join(_lines(message))})
        else:
            plain.append(message)
    if tools:
        functions = "\n".join(json.dumps(tool.described()["function"], ensure_ascii=False) for tool in tools)
        own = plain.pop(0)["content"] + "\n\n" if plain[0]["role"] == "system" else ""
        plain.insert(0, {"role": "system", "content": own + _INSTRUCTIONS.format(functions=functions)})
    return plain


def _lines(message: dict[str, Any]) -> Iterator[str]:
    if message["content"]:
        yield message["content"]
    for call in message["tool_calls"]:
        yield from ("<tool_call>", json.dumps(call["function"], ensure_ascii=False), "</tool_call>")
