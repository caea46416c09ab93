"""The parts of a decoder layer, with their weights."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from elinvar.backend.base import Activation, Attention, Floats, Ops, PackedMatrix, Rows
from elinvar.model.config import Mixture, Rotary
from elinvar.model.parallel import Split

Join: TypeAlias = Callable[[Rows, Split], Rows]
"""Puts all ranks' columns together."""


@dataclass(frozen=True)
class Linear:
    matrix: PackedMatrix
    bias: Floats | None = None
    activation: Activation = "none"

    def __call__(self, ops: Ops, x: Rows, residual: Rows | None = None) -> Rows:
        return ops.linear(x, self.matrix, self.bias, residual, self.activation)


@dataclass(frozen=True)
class Norm:
    gain: Floats
    bias: Floats | None
    epsilon: float

    def __call__(self, ops: Ops, x: Rows, residual: Rows | None = None) -> Rows:
        return ops.norm(x, self.gain, self.epsilon, self.bias, residual)


@dataclass(frozen=True)
class Mlp:
    up: Linear
    down: Linear
    inner: Split

    def __call__(self, ops: Ops, x: Rows, join: Join, residual: Rows | None) -> Rows:
        return self.down(ops, join(self.up(ops, x), self.inner), residual)


@dataclass(frozen=True)
class Experts:
    """Every rank has the whole router, and its own columns of every expert."""

    mixture: Mixture
    router: PackedMatrix
    experts: list[Mlp]

    def __call__(self, ops: Ops, x: Rows, join: Join, residual: Rows | None) -> Rows:
        first = self.experts[0]
        routes = ops.route(ops.linear(x, self.router), self.mixture.chosen, self.mixture.normalized)
        inner = ops.expert_linear(
            x, routes, [expert.up.matrix for expert in self.experts], first.up.activation
        )
        results = ops.expert_linear(
            join(inner, first.inner), routes, [expert.down.matrix for expert in self.experts]
        )
        return ops.mix_experts(results, routes, residual)


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: Linear
    rotary: Rotary | None
    attention: Attention
    attention_out: Linear
    after_attention: Norm | None
    mlp_norm: Norm
    mlp: Mlp | Experts
    after_mlp: Norm | None
