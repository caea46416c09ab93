"""Gated DeltaNet: linear attention, whose state is one matrix for each head."""

from dataclasses import dataclass

import numpy as np

from elinvar.backend.base import Rows
from elinvar.errors import SetupError
from elinvar.model.cache_spec import RecurrentState
from elinvar.model.layers.context import Description, ForwardPass, ResidualForward, Scope
from elinvar.model.layers.recurrent import decay_rates
from elinvar.model.layers.weights import Part


@dataclass(frozen=True, kw_only=True)
class GatedDeltaNet:
    """Ranks split it by key heads, each with the value heads that share it."""

    name: str = "linear_attn"
    hidden_size: int
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    """Of the convolution over the queries, keys and values."""
    epsilon: float
    """Of the norm on each head's output."""

    context_products = 0

    def __post_init__(self) -> None:
        if self.value_heads % self.key_heads:
            raise SetupError(
                f"config.json has {self.value_heads} linear value heads, no multiple of "
                f"{self.key_heads} linear key heads"
            )

    @property
    def key_size(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def value_size(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def channels(self) -> int:
        """The queries, keys and values together."""
        return 2 * self.key_size + self.value_size

    @property
    def cache(self) -> RecurrentState:
        return RecurrentState(
            self.channels, self.taps, self.value_heads, self.key_dim, self.value_dim, units=self.key_heads
        )

    @property
    def parameters(self) -> int:
        return self.hidden_size * (self.channels + 2 * self.value_size + 2 * self.value_heads)

    @property
    def active_parameters(self) -> int:
        return self.parameters

    def describe(self) -> Description:
        return {
            "kind": "gated_delta_net",
            "name": self.name,
            "hidden_size": self.hidden_size,
            "key_heads": self.key_heads,
            "value_heads": self.value_heads,
            "key_dim": self.key_dim,
            "value_dim": self.value_dim,
            "taps": self.taps,
            "epsilon": self.epsilon,
        }

    def load(self, scope: Scope) -> ResidualForward:
        scope = scope.within(self.name)
        weights = scope.weights
        slot = scope.slot
        assert slot
        keys = scope.shard.split_heads(self.key_heads, self.key_size)
        values = scope.shard.split_heads(self.key_heads, self.value_size)
        heads = scope.shard.split_heads(self.key_heads, self.value_heads)
        runs = [
            (keys, range(self.key_size)),
            (keys, range(self.key_size, 2 * self.key_size)),
            (values, range(2 * self.key_size, self.channels)),
        ]
        own_channels = [rows[index] for split, rows in runs for index in split.own]

        qkv = [Part(scope.name("in_proj_qkv"), self.channels, split, rows) for split, rows in runs]
        z = Part(scope.name("in_proj_z"), self.value_size, values)
        qkvz_proj = weights.stacked([*qkv, z], self.hidden_size)
        # An error in a decay compounds over all later tokens, so these few rows are a matrix of their own.
        gates = {scope.name("in_proj_b"): heads, scope.name("in_proj_a"): heads}
        gates_proj = weights.linear(gates, self.hidden_size, min_bits=8)
        outputs = {scope.name("out_proj"): scope.shard.split(self.hidden_size)}
        out_proj = weights.linear(outputs, self.value_size)

        conv = weights.floats(scope.name("conv1d.weight"), (self.channels, 1, self.taps))[own_channels, 0]
        rates = decay_rates(weights.vector(scope.name("A_log"), self.value_heads)[heads.own])
        step_bias = weights.vector(scope.name("dt_bias"), self.value_heads)[heads.own]
        norm_weight = np.tile(weights.vector(scope.name("norm.weight"), self.value_dim), len(heads.own))
        own_key_heads = len(keys.own) // self.key_dim

        def forward(run: ForwardPass, x: Rows, residual: Rows | None) -> Rows:
            ops = run.ops
            qkvz = qkvz_proj(ops, x)  # [tokens, own channels + own values]
            ba = gates_proj(ops, x)  # [tokens, 2 * own value heads]
            convolved = ops.causal_conv(qkvz, slot, conv, None, "silu")  # [tokens, own channels]
            mixed = ops.delta_rule(convolved, ba, slot, own_key_heads, rates, step_bias)
            if scope.outputs_only:
                mixed = ops.output_rows(mixed)
                qkvz = ops.output_rows(qkvz)
            gated = ops.gated_norm(
                mixed, qkvz, len(own_channels), norm_weight, self.value_dim, self.epsilon, gate_first=False
            )  # [tokens, own values]
            return out_proj(ops, run.gather(gated, values), residual)  # [tokens, own hidden]

        return forward
