"""Hermes's calls, for a template that ignores `tool_calls` in the history, as SmolLM3's does."""

import json
from collections.abc import Sequence
from typing import Any

from elinvar.errors import RequestError
from elinvar.text.chat.formats.hermes import Hermes
from elinvar.text.chat.tools import Tool


class HermesText(Hermes):
    def matches(self, template: str) -> bool:
        return super().matches(template) and "tool_calls" not in template

    def fit_messages(self, messages: list[dict[str, Any]], tools: Sequence[Tool]) -> list[dict[str, Any]]:
        """Earlier calls become their message's text, or the model would make them again."""
        return [with_calls_as_text(message) for message in messages]


def with_calls_as_text(message: dict[str, Any]) -> dict[str, Any]:
    if "tool_calls" not in message:
        return message
    lines = [message["content"]] if message["content"] else []
    for call in message["tool_calls"]:
        try:
            lines += ["<tool_call>", json.dumps(call["function"], ensure_ascii=False), "</tool_call>"]
        except (TypeError, ValueError, RecursionError) as error:
            raise RequestError("messages", f"have a call whose arguments are not JSON: {error}") from None
    return {"role": message["role"], "content": "\n".join(lines)}
