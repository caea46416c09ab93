"""Prompts for code models that fill in the middle between a prefix and a suffix."""

from dataclasses import dataclass
from typing import Self

from elinvar.text.tokenizer import Tokenizer

_MARKERS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma, Granite 4
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # noqa: RUF001 - DeepSeek
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
)
_ENDS = (
    *("<|endoftext|>", "<|fim_pad|>", "<fim_pad>", "▁<EOT>"),
    *("<|file_sep|>", "<file_sep>", "<|file_separator|>", "<|repo_name|>", "<repo_name>"),
)


@dataclass(frozen=True)
class Infill:
    """A model's tokens for filling in."""

    prefix: int
    suffix: int
    middle: int
    end_ids: tuple[int, ...]
    """The tokens with which training texts go on after the middle."""

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> Self | None:
        find = tokenizer.inner.token_to_id
        ends = tuple(token for token in map(find, _ENDS) if token is not None)
        for prefix, suffix, middle in (map(find, markers) for markers in _MARKERS):
            if prefix is not None and suffix is not None and middle is not None:
                return cls(prefix, suffix, middle, ends)
        return None

    def prompt(self, before: list[int], after: list[int]) -> list[int]:
        return [self.prefix, *before, self.suffix, *after, self.middle]
