"""What a step runs: spans of tokens, and the shape of the KV cache that their block tables point into."""

from dataclasses import dataclass
from typing import Final, Literal, NamedTuple, TypeAlias

KvDtype: TypeAlias = Literal["f16", "int8"]

BLOCK_SIZE: Final = 32
"""Positions in a block of the KV cache."""

NO_BLOCK: Final = -1
"""Stands in a block table for a block that has left the window."""


@dataclass(frozen=True)
class CacheShape:
    """The layout of one cache group: like layers, which share a pool of blocks and a block table."""

    dtype: KvDtype
    layers: int
    """May be 0, in a pipeline stage that has none of the group's layers."""
    kv_heads: int
    head_dim: int


class Span(NamedTuple):
    """Consecutive tokens of one sequence."""

    tokens: list[int]
    position: int
    """Of the first token."""
    outputs: int
    """How many of the last tokens get a row of logits. Rows are numbered through the batch."""
    tables: list[list[int]]
    """A block table for each cache group, indexed by `position // BLOCK_SIZE`. It may be longer than the
    span needs. Entries before `first_visible_block` do not matter, and may be NO_BLOCK."""


def first_visible_block(position: int, window: int) -> int:
    """The index of the first block that a token at `position` attends to. A window of 0 is none."""
    return max(0, position + 1 - window) // BLOCK_SIZE if window else 0
