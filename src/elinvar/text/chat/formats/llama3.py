"""The calls of Llama 3, whose marker may be left out:

<|python_tag|>{"name": "weather", "parameters": {"city": "Bern"}}; {"name": ...}
"""

from collections.abc import Sequence
from typing import Any

from elinvar.text.chat.formats.json_calls import JsonCallFormat
from elinvar.text.chat.tools import Tool


class Llama3(JsonCallFormat):
    marker = "<|python_tag|>"
    between = ("; ",)
    marker_is_optional = True
    arguments_key = "parameters"

    def matches(self, template: str) -> bool:
        return "ipython" in template  # Its role for a tool's result.

    @property
    def openings(self) -> tuple[str, ...]:
        return (self.marker, "{")

    def fit_messages(self, messages: list[dict[str, Any]], tools: Sequence[Tool]) -> list[dict[str, Any]]:
        """Its templates take one call to a message."""
        fitted: list[dict[str, Any]] = []
        for message in messages:
            if "tool_calls" in message:
                fitted += [message | {"tool_calls": [call]} for call in message["tool_calls"]]
            else:
                fitted.append(message)
        return fitted
