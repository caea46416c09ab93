"""The calls of Mistral's older models, in one JSON array:

[TOOL_CALLS][{"name": "weather", "arguments": {"city": "Bern"}}, {"name": ...}]
"""

import hashlib
from collections.abc import Sequence
from typing import Any

from elinvar.text.chat.formats.json_calls import JsonCallFormat
from elinvar.text.chat.tools import Tool


class Mistral(JsonCallFormat):
    marker = "[TOOL_CALLS]"
    first = ("[",)
    between = (", ",)
    last = ("]",)

    def matches(self, template: str) -> bool:
        return self.marker in template

    def fit_messages(self, messages: list[dict[str, Any]], tools: Sequence[Tool]) -> list[dict[str, Any]]:
        return [with_short_ids(message) for message in messages]


def with_short_ids(message: dict[str, Any]) -> dict[str, Any]:
    """Makes each call id nine letters and digits, on which Mistral's templates insist."""
    if "tool_calls" in message:
        calls = [call | {"id": _short_id(call.get("id"))} for call in message["tool_calls"]]
        return message | {"tool_calls": calls}
    if message["role"] == "tool":
        return message | {"tool_call_id": _short_id(message.get("tool_call_id"))}
    return message


def _short_id(given: object) -> str:
    return hashlib.sha256(repr(given).encode()).hexdigest()[:9]
