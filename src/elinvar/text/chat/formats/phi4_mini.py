"""The calls of Phi-4-mini, in one JSON array:

<|tool_call|>[{"name": "weather", "arguments": {"city": "Bern"}}]<|/tool_call|>
"""

from collections.abc import Sequence
from typing import Any

from elinvar.text.chat.formats.base import as_json
from elinvar.text.chat.formats.json_calls import JsonCallFormat
from elinvar.text.chat.rewrites import with_calls_as_text
from elinvar.text.chat.tools import Tool


class Phi4Mini(JsonCallFormat):
    marker = "<|tool_call|>"
    first = ("[",)
    between = (", ",)
    last = ("]", "<|/tool_call|>")
    template_takes_tools = False

    def matches(self, template: str) -> bool:
        return "<|/tool|>" in template

    def fit_messages(self, messages: list[dict[str, Any]], tools: Sequence[Tool]) -> list[dict[str, Any]]:
        """Its template takes the tools as text on the system message, and makes a token of each role."""
        fitted = [
            message | {"role": "tool_response"} if message["role"] == "tool" else message
            for message in with_calls_as_text(messages, self)
        ]
        if not tools:
            return fitted
        system = fitted.pop(0) if fitted[0]["role"] == "system" else {"role": "system", "content": ""}
        return [system | {"tools": as_json([tool.for_template()["function"] for tool in tools])}, *fitted]
