"""Causal self-attention with grouped queries, over a paged KV cache."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from elinvar.backend.base import Attention, Floats, Rows
from elinvar.errors import SetupError
from elinvar.model.cache_spec import PagedKv
from elinvar.model.layers.context import Description, ForwardPass, ResidualForward, Scope
from elinvar.model.layers.linear import Linear
from elinvar.model.layers.norm import RmsNorm
from elinvar.model.layers.rotary import Rotary
from elinvar.model.parallel import WHOLE, Shard, Split

# The noise in scores above which 8-bit keys are refused. At this much, small test models lose about as much
# accuracy as they do with 8-bit weights; the loss grows with its square.
_MAX_SCORE_NOISE = 0.1
# The noise above which a layer keeps to floats under --attention int8. It is part of that arithmetic.
_MAX_INTEGER_NOISE = 0.08
# Rounding a rotated head to int8 leaves about this share of its size as error, in a query and in a key.
_INTEGER_ERROR = 0.008


@dataclass(frozen=True)
class OutputGate:
    """Its sigmoids multiply attention's result, before the output projection."""

    module: str
    """A projection without a bias; or `q_proj`, in which each head's gates then follow its query."""
    per_head: bool = False
    """Whether a head has one gate, and not one for each dimension."""

    @property
    def layout(self) -> Literal["interleaved", "elements", "heads"]:
        if self.module == "q_proj":
            return "interleaved"
        return "heads" if self.per_head else "elements"


@dataclass(frozen=True)
class PositionScale:
    """Multiplies a query by `1 + beta * log(1 + position // period)`."""

    beta: float
    period: int


@dataclass(frozen=True, kw_only=True)
class SelfAttention:
    """Ranks split it by KV heads, each with its own queries. With one KV head, they split the queries."""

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
    value_norm: bool = False
    """Whether each head of the values is normalized too, without a weight. It needs `qk_norms`."""
    keys_are_values: bool = False
    """Whether `k_proj` also gives the values."""
    kv_source: int | None = None
    """The index of an earlier layer whose keys and values it reads. It then has none of its own."""
    gate: OutputGate | None = None
    sinks: bool = False
    """Whether each head has a learned score that joins the softmax, and has no value."""
    position_scale: PositionScale | None = None
    output_name: str = "o_proj"

    def __post_init__(self) -> None:
        check_groups(self.heads, self.kv_heads)
        if self.head_dim % 2 or self.head_dim == 0:
            raise SetupError(
                f"config.json gives heads of size {self.head_dim}; rotary embedding needs an even size"
            )

    @property
    def cache(self) -> PagedKv | None:
        if self.kv_source is not None:
            return None
        query_heads = self.heads if self.kv_heads == 1 else 0
        return PagedKv(self.kv_heads, self.head_dim, self.window, query_heads=query_heads)

    @property
    def parameters(self) -> int:
        projected = sum(rows.total for rows in self._projections(WHOLE).values())
        return self.hidden_size * (projected + self.heads * self.head_dim)

    @property
    def active_parameters(self) -> int:
        return self.parameters

    @property
    def context_products(self) -> int:
        return 2 * self.heads * self.head_dim

    def describe(self) -> Description:
        description: Description = {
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
        later: Description = {
            "value_norm": self.value_norm,
            "keys_are_values": self.keys_are_values,
            "gate": self.gate and {"module": self.gate.module, "layout": self.gate.layout},
            "sinks": self.sinks,
            "position_scale": self.position_scale and [self.position_scale.beta, self.position_scale.period],
        }
        description |= {key: value for key, value in later.items() if value}
        if self.kv_source is not None:
            description["kv_source"] = self.kv_source
        if self.output_name != "o_proj":
            description["output_name"] = self.output_name
        return description

    def load(self, scope: Scope) -> ResidualForward:
        scope = scope.within(self.name)
        results = self._split_queries(scope.shard, self.head_dim)
        biases = self._load_biases(scope)
        qkv_proj = self._load_projections(scope, biases)
        outputs = {scope.name(self.output_name): scope.shard.split(self.hidden_size)}
        o_proj = scope.weights.linear(outputs, results.total, self.output_bias)
        attention = self._operation(scope)

        def forward(run: ForwardPass, x: Rows, residual: Rows | None) -> Rows:
            cache = run.ops.cache_shape(attention.group)
            if "k_proj" in biases and cache.dtype == "int8":
                self._check_int8_keys(scope, biases, attention.scale)
            angles = run.angles(self.rotary) if self.rotary else None
            qkv = qkv_proj(run.ops, x)  # [tokens, (own heads + 2 * own KV heads) * head_dim]
            outputs_only = scope.outputs_only or x.shape.outputs_only
            layer = attention._replace(outputs_only=True) if outputs_only else attention
            if cache.attention == "int8" and self._integer_noise(biases, attention) <= _MAX_INTEGER_NOISE:
                layer = layer._replace(integer=True)
            mixed = run.ops.attention(qkv, angles, layer)  # [tokens, own heads * head_dim]
            return o_proj(run.ops, run.gather(mixed, results), residual)  # [tokens, own hidden]

        return forward

    def _split_queries(self, shard: Shard, head_width: int) -> Split:
        return shard.split_heads(self.heads if self.kv_heads == 1 else self.kv_heads, self.heads * head_width)

    def _projections(self, shard: Shard) -> dict[str, Split]:
        """The modules that read the layer's input, in the order in which the operation takes them."""
        layout = self.gate and self.gate.layout
        modules = {
            "q_proj": self._split_queries(shard, self.head_dim * (2 if layout == "interleaved" else 1))
        }
        if self.kv_source is None:
            kv_shard = WHOLE if self.kv_heads == 1 else shard
            modules["k_proj"] = kv_shard.split_heads(self.kv_heads, self.kv_heads * self.head_dim)
            if not self.keys_are_values:
                modules["v_proj"] = modules["k_proj"]
        if self.gate and layout != "interleaved":
            modules[self.gate.module] = self._split_queries(shard, 1 if self.gate.per_head else self.head_dim)
        return modules

    def _load_biases(self, scope: Scope) -> dict[str, Floats]:
        """Each projection's, whole."""
        if not self.qkv_bias:
            return {}
        return {
            name: scope.weights.vector(scope.name(f"{name}.bias"), rows.total)
            if name in ("q_proj", "k_proj", "v_proj")
            else np.zeros(rows.total, np.float32)
            for name, rows in self._projections(WHOLE).items()
        }

    def _load_projections(self, scope: Scope, biases: dict[str, Floats]) -> Linear:
        modules = self._projections(scope.shard)
        named = {scope.name(name): rows for name, rows in modules.items()}
        matrix = scope.weights.linear(named, self.hidden_size).matrix
        if not biases:
            return Linear(matrix)
        return Linear(matrix, np.concatenate([biases[name][rows.own] for name, rows in modules.items()]))

    def _check_int8_keys(self, scope: Scope, biases: dict[str, Floats], scale: float) -> None:
        """A key has one scale, so a huge bias leaves few of its 8 bits for what tells tokens apart."""
        if self.qk_norms:
            return
        peaks = abs(biases["k_proj"]).reshape(self.kv_heads, -1).max(axis=1)
        query_biases = biases["q_proj"].reshape(self.kv_heads, self.heads // self.kv_heads, -1)
        # Beside its bias, a query is taken to have elements of size 1.
        query_norms = np.sqrt((1 + query_biases[..., : self.head_dim] ** 2).sum(axis=2)).max(axis=1)
        rounding_errors = peaks / 127 / math.sqrt(12)
        if (scale * query_norms * rounding_errors).max() > _MAX_SCORE_NOISE:
            raise SetupError(
                f"--kv-cache-dtype int8 would spoil this model's answers: {scope.name('k_proj.bias')} "
                f"reaches {peaks.max():.0f}, which leaves too few bits for the rest of a key; "
                "use --kv-cache-dtype f16"
            )

    def _integer_noise(self, biases: dict[str, Floats], attention: Attention) -> float:
        """The error in scores if queries and keys are rounded, as far as their biases and norms foretell it.

        Huge ones, as in a few of Qwen's layers, would leave too few bits for what tells tokens apart.
        """
        sizes = []
        for name, weight in (("q_proj", attention.query_weight), ("k_proj", attention.key_weight)):
            if weight is not None:
                sizes.append(_largest_norm(weight[None]))
            elif name in biases:
                sizes.append(
                    _largest_norm(biases[name].reshape(-1, self.head_dim)) + math.sqrt(self.head_dim)
                )
            else:
                return 0
        return attention.scale * math.prod(sizes) * _INTEGER_ERROR / math.sqrt(self.head_dim)

    def _operation(self, scope: Scope) -> Attention:
        slot = scope.slot if self.kv_source is None else scope.earlier_slots[self.kv_source]
        assert slot
        heads = self._split_queries(scope.shard, 1).own
        attention = Attention(
            group=slot.group,
            layer=slot.layer,
            heads=len(heads),
            scale=self.scale or 1 / math.sqrt(self.head_dim),
            window=self.window,
            cap=self.soft_cap,
            gate=self.gate.layout if self.gate else None,
        )
        if self.kv_source is not None:
            attention = attention._replace(parts="q")
        elif self.keys_are_values:
            attention = attention._replace(parts="qk")
        if self.sinks:
            attention = attention._replace(sinks=scope.weights.vector(scope.name("sinks"), self.heads)[heads])
        if growth := self.position_scale:
            attention = attention._replace(position_beta=growth.beta, position_period=growth.period)
        if not self.qk_norms:
            return attention
        q_norm, k_norm = self.qk_norms
        return attention._replace(
            query_weight=q_norm.load_weight(scope),
            key_weight=k_norm.load_weight(scope) if self.kv_source is None else None,
            value_weight=np.ones(self.head_dim, np.float32) if self.value_norm else None,
            epsilon=q_norm.epsilon,
        )


def check_groups(heads: int, kv_heads: int) -> None:
    if heads % kv_heads:
        raise SetupError(f"config.json has {heads} attention heads, no multiple of {kv_heads} KV heads")


def _largest_norm(rows: Floats) -> float:
    """Its sums are exact, so that every machine decides alike."""
    return math.sqrt(max(math.fsum(value * value for value in row) for row in rows.tolist()))
