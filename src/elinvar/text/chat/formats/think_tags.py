"""The thinking of Qwen3, DeepSeek-R1 and SmolLM3: `<think>...</think>` before the answer."""

from elinvar.text.chat.formats.base import ThinkingFormat


class ThinkTags(ThinkingFormat):
    start = "<think>"
    end = "</think>"
