"""The thinking of Ministral 3 and Magistral: `[THINK]...[/THINK]` before the answer."""

from elinvar.text.chat.formats.base import ThinkingFormat


class MistralThink(ThinkingFormat):
    start_pieces = ("[THINK]",)
    end = "[/THINK]"

    def is_only_text_to(self, template: str) -> bool:
        return "reasoning_content" not in template  # The older templates.
