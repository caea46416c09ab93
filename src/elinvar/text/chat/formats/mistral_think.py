"""The thinking of Ministral 3 and Magistral: `[THINK]...[/THINK]` before the answer."""

from typing import Any

from elinvar.text.chat.formats.base import ThinkingFormat


class MistralThink(ThinkingFormat):
    start_pieces = ("[THINK]",)
    end = "[/THINK]"

    def fit_messages(self, messages: list[dict[str, Any]], template: str) -> list[dict[str, Any]]:
        """The older templates take thinking only as a part of the content."""
        return messages if "reasoning_content" in template else list(map(self._with_thinking, messages))

    def _with_thinking(self, message: dict[str, Any]) -> dict[str, Any]:
        if message["role"] != "assistant" or not (thinking := message.get("reasoning_content")):
            return message
        return message | {"content": f"{self.start}{thinking}{self.end}{message['content']}"}
