"""Tools for a template that has none: the system message describes them, and asks for Hermes's calls."""

import json
from collections.abc import Sequence
from itertools import groupby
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
        for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
            if are_results:
                results = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in run)
                plain.append({"role": "user", "content": "\n".join(results)})
            else:
                plain += map(with_calls_as_text, run)
        if tools:
            system = plain.pop(0)["content"] + "\n\n" if plain[0]["role"] == "system" else ""
            plain.insert(0, {"role": "system", "content": system + _instructions(tools)})
        return plain


def _instructions(tools: Sequence[Tool]) -> str:
    functions = [json.dumps(tool.for_template()["function"], ensure_ascii=False) for tool in tools]
    return _INSTRUCTIONS.format(functions="\n".join(functions))
