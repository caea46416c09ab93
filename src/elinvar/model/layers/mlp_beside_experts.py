"""Gemma 4's feed-forward block with experts."""

import math
from dataclasses import dataclass

import numpy as np

from elinvar.backend.base import Rows
from elinvar.model.layers.context import Description, ForwardPass, ResidualForward, Scope
from elinvar.model.layers.mlp import Mlp
from elinvar.model.layers.moe import Moe
from elinvar.model.layers.norm import RmsNorm


@dataclass(frozen=True)
class MlpBesideExperts:
    """The sum of an MLP and of experts, each between two norms. The router has a norm of its own."""

    mlp: Mlp
    moe: Moe
    epsilon: float

    cache = None
    context_products = 0

    @property
    def parameters(self) -> int:
        return self.mlp.parameters + self.moe.parameters

    @property
    def active_parameters(self) -> int:
        return self.mlp.active_parameters + self.moe.active_parameters

    def describe(self) -> Description:
        return {
            "kind": "mlp_beside_experts",
            "mlp": self.mlp.describe(),
            "moe": self.moe.describe(),
            "epsilon": self.epsilon,
        }

    def load(self, scope: Scope) -> ResidualForward:
        size = self.mlp.hidden_size
        hidden = scope.shard.split(size)

        def norm(name: str) -> ResidualForward:
            return RmsNorm(name, size, self.epsilon).load(scope)

        before_mlp = norm("pre_feedforward_layernorm")
        mlp = self.mlp.load(scope)
        after_mlp = norm("post_feedforward_layernorm_1")
        router_weight = scope.weights.vector(scope.name("router.scale"), size) / np.float32(math.sqrt(size))
        route = self.moe.load_router(scope)
        before_experts = norm("pre_feedforward_layernorm_2")
        experts = self.moe.load_experts(scope)
        after_experts = norm("post_feedforward_layernorm_2")

        def forward(run: ForwardPass, x: Rows, residual: Rows | None) -> Rows:
            dense = run.gather(mlp(run, before_mlp(run, x, None), None), hidden)
            routing = route(run, run.ops.norm(x, router_weight, self.epsilon))
            sparse = run.gather(experts(run, before_experts(run, x, None), routing, None), hidden)
            total = run.own_columns(after_experts(run, sparse, after_mlp(run, dense, None)), hidden)
            return run.ops.scale(total, 1, residual) if residual else total

        return forward
