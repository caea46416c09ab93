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

    def is_only_text_to(self, template: str) -> bool:
        return not thinking_keys(template) and not _CUTS_THINKING.search(template)  # As to SmolLM3's.

    def with_thinking_as_text(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Only the thinking behind this turn's calls is kept."""
        start = max((index for index, each in enumerate(messages) if each["role"] == "user"), default=0)
        return messages[:start] + [
            self.within_content(message) if "tool_calls" in message else message
            for message in messages[start:]
        ]
