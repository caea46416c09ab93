"""What a step runs: spans of tokens, and the shapes of the caches that their tables point into."""

from dataclasses import dataclass
from typing import Final, Literal, NamedTuple, TypeAlias

KvDtype: TypeAlias = Literal["f16", "int8"]
AttentionDtype: TypeAlias = Literal["f32", "int8"]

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
    latent_dim: int = 0
    """If not 0, a key's last `latent_dim` dimensions are also its value, and are stored once."""
    attention: AttentionDtype = "f32"
    """What its layers multiply, where they can."""


@dataclass(frozen=True)
class StateShape:
    """The layout of a group of recurrent layers. One block is a sequence's whole state at one position."""

    layers: int
    """May be 0, as in `CacheShape`."""
    channels: int
    taps: int
    """Of each layer's convolution."""
    heads: int
    """Each has a matrix of `[key_dim, value_dim]` floats. A layer that only convolves has none."""
    key_dim: int
    value_dim: int
    max_drafts: int = 0
    """The most tokens that a block can take back."""


GroupShape: TypeAlias = CacheShape | StateShape


class CacheSlot(NamedTuple):
    """Where a layer keeps its state."""

    group: int
    layer: int
    """Among the layers of the group that this shard holds."""


class Variant(NamedTuple):
    """The weights and the adapter that a sequence runs on, from its start to its end."""

    weights: str = ""
    """The key under which they were added, unless they are those that the program was compiled with."""
    adapter: str = ""
    """Its digest, if there is one."""


BASE: Final = Variant()


class Span(NamedTuple):
    """Consecutive tokens of one sequence."""

    tokens: list[int]
    position: int
    """Of the first token."""
    outputs: int
    """How many of the last tokens get a row of logits. Rows are numbered through the batch."""
    tables: list[list[int]]
    """A block table for each cache group, indexed by `position // BLOCK_SIZE`. It may be longer than the
    span needs. Entries before `first_visible_block` do not matter, and may be NO_BLOCK.

    A recurrent group's table is `[source, *snapshots, target]`. The source has the state at `position`,
    and is not read at position 0. Each snapshot gets the state at one of `checkpoints`, and the target
    that at the span's end. The target may be the source. No other span of the batch may use a block that
    this one writes."""
    checkpoints: tuple[int, ...] = ()
    """Counts of the sequence's tokens. They rise, lie after `position`, and cover no draft."""
    drafts: int = 0
    """How many of the last tokens may be rejected; fewer than all. The target can then be the source of
    a span that starts at any of them, or at the end."""
    pair_start: int = 0
    """If not 0, the position at which the second text of a pair begins."""
    unpooled: int = 0
    """How many of a text's first tokens pooling leaves out."""
    variant: Variant = BASE
    """The spans of one step may differ in their adapters, but not in their weights."""


class AheadSpans(NamedTuple):
    """Spans of one token and one output each, whose tokens are still on the device. It has a list a field."""

    sources: list[int]
    """The index of the sample request that chooses each one's token."""
    positions: list[int]
    tables: list[list[list[int]]]


def first_visible_block(position: int, window: int) -> int:
    """The index of the first block that a token at `position` attends to. A window of 0 is none."""
    return max(0, position + 1 - window) // BLOCK_SIZE if window else 0
