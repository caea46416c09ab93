"""The calls of Llama 3, whose marker may be left out:

<|python_tag|>{"name": "weather", "parameters": {"city": "Bern"}}; {"name": ...}

Its templates ask for these, but Llama 3.2 also answers with `[weather(city="Bern")]`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from elinvar.text.chat.formats.base import Emit
from elinvar.text.chat.formats.json_calls import JsonCallFormat
from elinvar.text.chat.formats.pythonic import BarePythonic
from elinvar.text.chat.reader import Reader, Waiting
from elinvar.text.chat.tools import Tool


class Llama3(JsonCallFormat):
    marker = "<|python_tag|>"
    between = ("; ",)
    marker_is_optional = True
    arguments_key = "parameters"

    def matches(self, template: str) -> bool:
        return "ipython" in template  # Its role for a tool's result.

    def openings(self, tools: Mapping[str, Tool]) -> tuple[str, ...]:
        return (self.marker, "{", *(f"[{name}(" for name in tools))

    def parse_calls(self, reader: Reader, tools: Mapping[str, Tool], emit: Emit) -> Waiting[bool]:
        for name in tools if (yield from reader.sees("[")) else ():
            if (yield from reader.sees(f"[{name}(")):
                return (yield from BarePythonic().parse_calls(reader, tools, emit))
        return (yield from super().parse_calls(reader, tools, emit))

    def fit_messages(self, messages: list[dict[str, Any]], tools: Sequence[Tool]) -> list[dict[str, Any]]:
        """Its templates take one call to a message."""
        fitted: list[dict[str, Any]] = []
        for message in messages:
            if "tool_calls" in message:
                fitted += [message | {"tool_calls": [call]} for call in message["tool_calls"]]
            else:
                fitted.append(message)
        return fitted
