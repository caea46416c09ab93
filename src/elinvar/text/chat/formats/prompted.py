"""Tools for a template that has none: the system message describes them, and asks for Hermes's calls."""

import json
from collections.abc import Sequence
from typing import Any

from elinvar.text.chat.formats.hermes import Hermes
from elinvar.text.chat.formats.hermes_text import with_calls_as_text
from elinvar.text.chat.tools import Tool

_INSTRUCTIONS = """You can call these functions:
{functions}

To call one, write its name and its arguments as JSON, in this form:
<tool_call>
{{"name": "the function's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>
Its result will come back to you in <tool_response> tags."""


class Prompted(Hermes):
    template_takes_tools = False

    def fit_messages(self, messages: list[dict[str, Any]], tools: Sequence[Tool]) -> list[dict[str, Any]]:
        """Calls, results and tools all become plain text. Results in a row share one user message."""
        plain: list[dict[str, Any]] = []
        previous_role = None
        for message in messages:
            if message["role"] == "tool":
                earlier = plain.pop()["content"] + "\n" if previous_role == "tool" else ""
                result = f"<tool_response>\n{message['content']}\n</tool_response>"
                plain.append({"role": "user", "content": earlier + result})
            else:
                plain.append(with_calls_as_text(message))
            previous_role = message["role"]
        if tools:
            system = plain.pop(0)["content"] + "\n\n" if plain[0]["role"] == "system" else ""
            plain.insert(0, {"role": "system", "content": system + _instructions(tools)})
        return plain


def _instructions(tools: Sequence[Tool]) -> str:
    functions = [json.dumps(tool.for_template()["function"], ensure_ascii=False) for tool in tools]
    return _INSTRUCTIONS.format(functions="\n".join(functions))
