"""Self-attention in both directions, over whole texts."""

import math
from dataclasses import dataclass

import numpy as np

from elinvar.backend.base import Floats, Rows
from elinvar.backend.ops.encoder import EncoderAttention
from elinvar.model.layers.attention import check_groups
from elinvar.model.layers.context import Description, ForwardPass, ResidualForward, Scope
from elinvar.model.layers.norm import RmsNorm
from elinvar.model.layers.rotary import Rotary
from elinvar.model.parallel import WHOLE


@dataclass(frozen=True)
class RelativeBias:
    """A learned score for each head and each bucket of distances, which all layers share."""

    name: str
    """Of the tensor, `[buckets, heads]`."""
    size: int
    """The number of buckets."""
    buckets: tuple[int, ...]
    """The bucket of each key, from the furthest before a query to the furthest after it."""

    def describe(self) -> Description:
        return {"name": self.name, "size": self.size, "buckets": self.buckets}

    def load(self, scope: Scope, heads: int) -> Floats:
        table = scope.weights.floats(self.name, (self.size, heads))
        return np.ascontiguousarray(table[list(self.buckets)].T).ravel()  # [heads * distances]


@dataclass(frozen=True, kw_only=True)
class EncoderSelfAttention:
    name: str = "self_attn"
    hidden_size: int
    heads: int
    kv_heads: int
    head_dim: int
    rotary: Rotary | None = None
    reach: int | None = None
    """The greatest distance at which a token sees another."""
    scale: float | None = None
    """Multiplies the scores. By default, 1 / sqrt(head_dim)."""
    bias: bool = False
    qk_norms: tuple[RmsNorm, RmsNorm] | None = None
    """For each head of the queries and of the keys, before it is rotated. They share an epsilon."""
    relative_bias: RelativeBias | None = None

    cache = None

    def __post_init__(self) -> None:
        check_groups(self.heads, self.kv_heads)

    @property
    def parameters(self) -> int:
        return 2 * self.hidden_size * (self.heads + self.kv_heads) * self.head_dim

    @property
    def active_parameters(self) -> int:
        return self.parameters

    @property
    def context_products(self) -> int:
        return 2 * self.heads * self.head_dim

    def describe(self) -> Description:
        return {
            "kind": "encoder_attention",
            "name": self.name,
            "hidden_size": self.hidden_size,
            "heads": self.heads,
            "kv_heads": self.kv_heads,
            "head_dim": self.head_dim,
            "rotary": self.rotary and self.rotary.describe(),
            "reach": self.reach,
            "scale": self.scale,
            "bias": self.bias,
            "qk_norms": self.qk_norms and [norm.describe() for norm in self.qk_norms],
            "relative_bias": self.relative_bias and self.relative_bias.describe(),
        }

    def load(self, scope: Scope) -> ResidualForward:
        scope = scope.within(self.name)
        queries = WHOLE.split(self.heads * self.head_dim)
        keys = WHOLE.split(self.kv_heads * self.head_dim)
        inputs = {scope.name("q_proj"): queries, scope.name("k_proj"): keys, scope.name("v_proj"): keys}
        qkv_proj = scope.weights.linear(inputs, self.hidden_size, self.bias)
        outputs = {scope.name("o_proj"): WHOLE.split(self.hidden_size)}
        o_proj = scope.weights.linear(outputs, queries.total, self.bias)
        attention = self._operation(scope)

        def forward(run: ForwardPass, x: Rows, residual: Rows | None) -> Rows:
            angles = run.angles(self.rotary) if self.rotary else None
            qkv = qkv_proj(run.ops, x)  # [tokens, (heads + 2 * KV heads) * head_dim]
            mixed = run.ops.encoder_attention(qkv, angles, attention)  # [tokens, heads * head_dim]
            return o_proj(run.ops, mixed, residual)  # [tokens, hidden]

        return forward

    def _operation(self, scope: Scope) -> EncoderAttention:
        attention = EncoderAttention(
            heads=self.heads,
            kv_heads=self.kv_heads,
            head_dim=self.head_dim,
            scale=self.scale or 1 / math.sqrt(self.head_dim),
            reach=self.reach,
            relative_bias=self.relative_bias.load(scope, self.heads) if self.relative_bias else None,
            first_only=scope.first_only or None,
        )
        if not self.qk_norms:
            return attention
        q_norm, k_norm = self.qk_norms
        return attention._replace(
            query_weight=q_norm.load_weight(scope),
            key_weight=k_norm.load_weight(scope),
            epsilon=q_norm.epsilon,
        )
