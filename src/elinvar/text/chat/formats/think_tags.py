"""The thinking of Qwen3, DeepSeek-R1 and SmolLM3: `<think>...</think>` before the answer."""

from elinvar.text.chat.formats.base import ThinkingFormat


class ThinkTags(ThinkingFormat):
    start_pieces = ("<think>",)
    end = "</think>"
    is_readable_without_markers = True  # They are ordinary tokens.
