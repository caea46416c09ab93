"""A mixture of experts: a router sends each token to a few of many MLPs."""

from dataclasses import dataclass

from elinvar.backend.base import Rows
from elinvar.errors import SetupError
from elinvar.model.layers.context import Description, ForwardPass, ResidualForward, Scope
from elinvar.model.layers.mlp import Mlp


@dataclass(frozen=True, kw_only=True)
class Moe:
    """Every rank has the whole router, and its own columns of every expert."""

    name: str = "mlp"
    expert: Mlp
    """The shape of each."""
    experts: int
    top_k: int
    normalized: bool
    """Whether the weights of a token's experts add up to 1."""

    cache = None
    context_products = 0

    def __post_init__(self) -> None:
        if self.top_k > self.experts:
            raise SetupError(f"config.json sends each token to {self.top_k} of only {self.experts} experts")

    @property
    def parameters(self) -> int:
        return self.experts * self.expert.parameters

    @property
    def active_parameters(self) -> int:
        return self.top_k * self.expert.parameters

    def describe(self) -> Description:
        return {
            "kind": "moe",
            "name": self.name,
            "expert": self.expert.describe(),
            "experts": self.experts,
            "top_k": self.top_k,
            "normalized": self.normalized,
        }

    def load(self, scope: Scope) -> ResidualForward:
        scope = scope.within(self.name)
        expert = self.expert
        router = scope.weights.unquantized(scope.name("gate.weight"), self.experts, expert.hidden_size)
        projections = [
            expert.load_projections(scope.within(f"experts.{index}")) for index in range(self.experts)
        ]
        ups = [up.matrix for up, _ in projections]
        downs = [down.matrix for _, down in projections]
        intermediate = scope.shard.split(expert.intermediate_size)

        def forward(run: ForwardPass, x: Rows, residual: Rows | None) -> Rows:
            ops = run.ops
            routes = ops.route(ops.linear(x, router), self.top_k, self.normalized)
            activated = ops.expert_linear(x, routes, ups, expert.activation)
            activated = run.gather(activated, intermediate)  # [tokens * top_k, intermediate]
            results = ops.expert_linear(activated, routes, downs)  # [tokens * top_k, own hidden]
            return ops.mix_experts(results, routes, residual)  # [tokens, own hidden]

        return forward
