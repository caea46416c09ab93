"""The state that a layer keeps for a sequence between steps."""

from dataclasses import dataclass
from typing import TypeAlias

from elinvar.backend.base import AttentionDtype, CacheShape, KvDtype, StateShape
from elinvar.errors import SetupError
from elinvar.model.parallel import Shard


@dataclass(frozen=True)
class PagedKv:
    """Keys and values of past positions, in blocks."""

    kv_heads: int
    head_dim: int
    window: int = 0
    """The most positions that a token sees, itself included; 0 for all."""
    latent_dim: int = 0
    """If not 0, a key's last `latent_dim` dimensions are also its value, and are stored once."""
    query_heads: int = 0
    """Given where there is one KV head. Ranks then share out the queries, and each keeps the whole cache."""

    @property
    def units(self) -> int:
        """How many parts ranks can share out."""
        return self.query_heads or self.kv_heads

    @property
    def unit_name(self) -> str:
        return "attention heads" if self.query_heads else "KV heads"

    def shape(self, layers: int, shard: Shard, dtype: KvDtype, attention: AttentionDtype) -> CacheShape:
        if attention == "int8" and self.latent_dim:
            raise SetupError("--attention int8 does not apply to this model's latent attention; leave it out")
        own_heads = 1 if self.query_heads else len(shard.split_heads(self.kv_heads, self.kv_heads).own)
        return CacheShape(dtype, layers, own_heads, self.head_dim, self.latent_dim, attention)


@dataclass(frozen=True)
class RecurrentState:
    """A convolution's last inputs, and a matrix for each head. Its size does not grow with the sequence."""

    channels: int
    taps: int
    heads: int = 0
    key_dim: int = 0
    value_dim: int = 0
    units: int = 1
    """How many parts ranks can share out. Each has an equal share of the channels and the heads."""
    shared_channels: int = 0
    """Those of the channels that every rank has, as Mamba-2's B and C if there is one group."""

    @property
    def unit_name(self) -> str:
        return "groups of recurrent heads" if self.heads else "groups of convolution channels"

    def shape(self, layers: int, shard: Shard, max_drafts: int) -> StateShape:
        own = len(shard.split_heads(self.units, self.units).own)
        channels = (self.channels - self.shared_channels) // self.units * own + self.shared_channels
        heads = self.heads // self.units * own
        return StateShape(layers, channels, self.taps, heads, self.key_dim, self.value_dim, max_drafts)


CacheSpec: TypeAlias = PagedKv | RecurrentState
"""Layers with equal specs form a cache group: they share a pool of blocks and a block table."""
