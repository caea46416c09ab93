"""The state that a layer keeps for a sequence between steps."""

from dataclasses import dataclass
from typing import TypeAlias


@dataclass(frozen=True)
class PagedKv:
    """Keys and values of past positions, in blocks."""

    kv_heads: int
    head_dim: int
    window: int = 0
    """The most positions that a token sees, itself included; 0 for all."""


CacheSpec: TypeAlias = PagedKv
"""Layers with equal specs form a cache group: they share a pool of blocks and a block table."""
