"""Causal self-attention with grouped queries, over a paged KV cache."""

import math
from dataclasses import dataclass

from elinvar.backend.base import Attention, Rows
from elinvar.errors import SetupError
from elinvar.model.cache_spec import PagedKv
from elinvar.model.layers.context import Description, ForwardPass, ResidualForward, Scope
from elinvar.model.layers.norm import RmsNorm
from elinvar.model.layers.rotary import Rotary


@dataclass(frozen=True, kw_only=True)
class SelfAttention:
    """Ranks split it by KV heads, each with its own queries."""

    name: str = "self_attn"
    hidden_size: int
    heads: int
    kv_heads: int
    head_dim: int
    rotary: Rotary | None
    window: int = 0
    """The most positions that a token sees, itself included; 0 for all."""
    scale: float | None = None
    """Multiplies the scores. By default, 1 / sqrt(head_dim)."""
    soft_cap: float = 0.0
    """If not 0, scores become `soft_cap * tanh(score / soft_cap)`."""
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norms: tuple[RmsNorm, RmsNorm] | None = None
    """For each head of the queries and of the keys, before it is rotated. They share an epsilon."""

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise SetupError(
                f"config.json has {self.heads} attention heads, no multiple of {self.kv_heads} KV heads"
            )
        if self.head_dim % 2 or self.head_dim == 0:
            raise SetupError(
                f"config.json gives heads of size {self.head_dim}; rotary embedding needs an even size"
            )

    @property
    def cache(self) -> PagedKv:
        return PagedKv(self.kv_heads, self.head_dim, self.window)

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
            "kind": "self_attention",
            "name": self.name,
            "hidden_size": self.hidden_size,
            "heads": self.heads,
            "kv_heads": self.kv_heads,
            "head_dim": self.head_dim,
            "rotary": self.rotary and self.rotary.describe(),
            "window": self.window,
            "scale": self.scale,
            "soft_cap": self.soft_cap,
            "qkv_bias": self.qkv_bias,
            "output_bias": self.output_bias,
            "qk_norms": self.qk_norms and [norm.describe() for norm in self.qk_norms],
        }

    def load(self, scope: Scope) -> ResidualForward:
        scope = scope.within(self.name)
        queries = scope.shard.split_heads(self.kv_heads, self.heads * self.head_dim)
        keys = scope.shard.split_heads(self.kv_heads, self.kv_heads * self.head_dim)
        inputs = {scope.name("q_proj"): queries, scope.name("k_proj"): keys, scope.name("v_proj"): keys}
        qkv_proj = scope.weights.linear(inputs, self.hidden_size, self.qkv_bias)
        outputs = {scope.name("o_proj"): scope.shard.split(self.hidden_size)}
        o_proj = scope.weights.linear(outputs, queries.total, self.output_bias)
        attention = self._operation(scope, own_heads=len(queries.own) // self.head_dim)

        def forward(run: ForwardPass, x: Rows, residual: Rows | None) -> Rows:
            angles = run.angles(self.rotary) if self.rotary else None
            qkv = qkv_proj(run.ops, x)  # [tokens, (own heads + 2 * own KV heads) * head_dim]
            mixed = run.ops.attention(qkv, angles, attention)  # [tokens, own heads * head_dim]
            if scope.outputs_only:
                mixed = run.ops.output_rows(mixed)
            return o_proj(run.ops, run.gather(mixed, queries), residual)  # [tokens, own hidden]

        return forward

    def _operation(self, scope: Scope, own_heads: int) -> Attention:
        assert scope.slot
        attention = Attention(
            group=scope.slot.group,
            layer=scope.slot.layer,
            heads=own_heads,
            scale=self.scale or 1 / math.sqrt(self.head_dim),
            window=self.window,
            cap=self.soft_cap,
        )
        if not self.qk_norms:
            return attention
        q_norm, k_norm = self.qk_norms
        return attention._replace(
            query_weight=q_norm.load_weight(scope),
            key_weight=k_norm.load_weight(scope),
            epsilon=q_norm.epsilon,
        )
