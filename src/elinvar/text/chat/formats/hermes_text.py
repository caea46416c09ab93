"""Hermes's calls, for a template that ignores `tool_calls` in the history, as SmolLM3's does."""

from collections.abc import Sequence
from typing import Any

from elinvar.text.chat.formats.hermes import Hermes
from elinvar.text.chat.rewrites import with_calls_as_text
from elinvar.text.chat.tools import Tool


class HermesText(Hermes):
    def matches(self, template: str) -> bool:
        return super().matches(template) and "tool_calls" not in template

    def fit_messages(self, messages: list[dict[str, Any]], tools: Sequence[Tool]) -> list[dict[str, Any]]:
        """Earlier calls become their message's text, or the model would make them again."""
        return with_calls_as_text(messages, self)
