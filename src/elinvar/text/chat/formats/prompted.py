"""Tools for a template that has none: the system message describes them, and asks for Hermes's calls."""

from collections.abc import Sequence
from typing import Any

from elinvar.text.chat.formats.hermes import Hermes
from elinvar.text.chat.rewrites import with_calls_as_text, with_results_from_user, with_tools_in_system
from elinvar.text.chat.tools import Tool


class Prompted(Hermes):
    template_takes_tools = False

    def fit_messages(self, messages: list[dict[str, Any]], tools: Sequence[Tool]) -> list[dict[str, Any]]:
        """Calls, results and tools all become plain text."""
        return with_tools_in_system(with_results_from_user(with_calls_as_text(messages, self)), tools, self)
