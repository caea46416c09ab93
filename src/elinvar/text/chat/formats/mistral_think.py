"""The thinking of Ministral 3 and Magistral: `[THINK]...[/THINK]` before the answer."""

from typing import Any

from elinvar.text.chat.formats.base import ThinkingFormat


class MistralThink(ThinkingFormat):
    start_pieces = ("[THINK]",)
    end = "[/THINK]"

    def fit_messages(self, messages: list[dict[str, Any]], template: str) -> list[dict[str, Any]]:
        """The older templates take thinking only as a part of the content."""
        return messages if "reasoning_content" in template else list(map(self.within_content, messages))
