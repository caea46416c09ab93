"""The thinking of Qwen3, DeepSeek-R1 and SmolLM3: `<think>...</think>` before the answer."""

import re
from typing import Any

from elinvar.text.chat.formats.base import ThinkingFormat
from elinvar.text.chat.messages import thinking_keys

_CUTS_THINKING = re.compile(r"split\(\s*['\"]</think>")


class ThinkTags(ThinkingFormat):
    start_pieces = ("<think>",)
    end = "</think>"
    is_readable_without_markers = True  # They are ordinary tokens.

    def fit_messages(self, messages: list[dict[str, Any]], template: str) -> list[dict[str, Any]]:
        """SmolLM3's template knows thinking only as text. It gets that of this turn's calls."""
        if thinking_keys(template) or _CUTS_THINKING.search(template):
            return messages
        start = max((index for index, each in enumerate(messages) if each["role"] == "user"), default=0)
        return messages[:start] + [
            self.within_content(message) if "tool_calls" in message else message
            for message in messages[start:]
        ]
