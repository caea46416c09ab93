"""What an embedder's or a reranker's files say about its inputs and its results."""

from typing import Literal, TypeAlias

import msgspec

Task: TypeAlias = Literal["generate", "embed", "rerank"]
"""What a model is served for."""


class PoolingSettings(msgspec.Struct, frozen=True, kw_only=True):
    task: Literal["embed", "rerank"]
    dimensions: int
    """Of a vector; 1 for a reranker."""
    max_length: int
    """The most tokens in an input, special ones included."""
    normalize: bool = False
    """Whether vectors have length 1, unless a request says otherwise."""
    sigmoid: bool = False
    """Whether the model's own score is the sigmoid of its logit."""
    prompts: dict[str, str] = {}
    """Texts to put before an input, by name."""
    default_prompt: str | None = None
    """The name of the one that applies if a request names none."""
    pools_prompt: bool = True
    """Whether a prompt's tokens count in the mean."""
    lower_case: bool = False
    has_token_types: bool = False
    """Whether the second text of a pair has an embedding of its own added."""
    pair_template: str | None = None
    """For a reranker that is a decoder: the Jinja template of messages with the roles "system" (the
    prompt), "query" and "document". Other rerankers get the tokenizer's pair."""

    def describe(self) -> dict[str, object]:
        """For the fingerprint, with keys that never change. The template is named with the others."""
        return {
            "task": self.task,
            "dimensions": self.dimensions,
            "max_length": self.max_length,
            "normalize": self.normalize,
            "sigmoid": self.sigmoid,
            "prompts": self.prompts,
            "default_prompt": self.default_prompt,
            "pools_prompt": self.pools_prompt,
            "lower_case": self.lower_case,
            "has_token_types": self.has_token_types,
        }
