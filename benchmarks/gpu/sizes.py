"""How large the models and the loads are: real, or small enough for Triton's interpreter."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from benchmarks.machine import work_path
from benchmarks.shapes import LLAMA_3_8B

Depth = Literal["shallow", "whole"]
"""A shallow model has the same widths and kernels as the whole one, and loads several times faster."""


class Batch(NamedTuple):
    sequences: int
    tokens: int
    """In each prompt."""

    def __str__(self) -> str:
        return f"{self.sequences} × {self.tokens:,} tokens"


@dataclass(frozen=True, kw_only=True)
class Sizes:
    name: str
    settings: dict[str, Any]
    shallow_layers: int
    context: int
    """`max_model_len`, except for the long prompt."""
    cache_tokens: int
    """Enough for any of the loads that are timed."""
    long_prompt: int
    crowd_lengths: tuple[int, ...]
    """The prompts that are answered alone and in a crowd, the longest first."""
    odd_chunk: int
    """A step's tokens in the second engine that answers them."""
    scored_tokens: int
    """The prompt that is compared with Transformers."""
    steps: int
    """Decode steps in an answer."""
    rounds: int
    """Timings of each load, of which the median counts."""
    decodes: tuple[Batch, ...]
    """One stream, then the batch that peers also run, then any others.

    A prompt is a token longer than whole blocks, so that its second run only decodes.
    """
    prefills: tuple[Batch, ...]
    """The first is the one that is profiled."""
    copy_bytes: int
    matrix_side: int
    test_filter: str = ""

    def model(self, depth: Depth) -> Path:
        return work_path(f"gpu-{self.name}-{depth}")

    def write_model(self, depth: Depth) -> Path:
        """A checkpoint that is already there is kept."""
        if (self.model(depth) / "config.json").exists():
            return self.model(depth)
        from benchmarks.random_model import write_random_model

        layers = {"num_hidden_layers": self.shallow_layers} if depth == "shallow" else {}
        # With plain random weights, attention averages the context and drowns the token, so that an answer
        # repeats itself. With these gains it depends on its last token, and on a few earlier ones.
        gains = {"embed_tokens": self.settings["hidden_size"] ** 0.5, "q_proj": 3, "lm_head": 3}
        return write_random_model(self.model(depth), self.settings | layers, gains)


REAL = Sizes(
    name="llama-3-8b",
    settings=LLAMA_3_8B | {"max_position_embeddings": 131072},
    shallow_layers=4,
    context=8192,
    cache_tokens=98304,
    long_prompt=128_000,
    # Answers cross the edges of blocks, of tiles and of attention's parts.
    crowd_lengths=(4090, 2600, 2045, 1531, 1100, 1025, 1024, 1019, 700, 513, 508, 250, *range(1, 141)),
    odd_chunk=197,
    scored_tokens=1500,
    steps=48,
    rounds=3,
    decodes=(Batch(1, 129), Batch(64, 129), Batch(256, 129), Batch(1, 7681), Batch(64, 1025)),
    prefills=(Batch(1, 2048), Batch(1, 8000), Batch(16, 512), Batch(1, 128)),
    copy_bytes=1 << 32,
    matrix_side=8192,
)
TINY = Sizes(
    name="tiny",
    settings=REAL.settings
    | {
        "hidden_size": 64,
        "intermediate_size": 64,
        "vocab_size": 320,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "max_position_embeddings": 256,
    },
    shallow_layers=1,
    context=128,
    cache_tokens=1024,
    long_prompt=130,
    crowd_lengths=(62, 31, 30),
    odd_chunk=41,
    scored_tokens=40,
    steps=3,
    rounds=1,
    decodes=(Batch(1, 33), Batch(2, 33)),
    prefills=(Batch(1, 20),),
    copy_bytes=1 << 24,
    matrix_side=128,
    test_filter="unused_gpu",
)
