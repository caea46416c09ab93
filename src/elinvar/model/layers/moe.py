"""A mixture of experts: a router sends each token to a few of many MLPs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from elinvar.backend.base import Floats, Rows
from elinvar.model.layers.context import Description, ForwardPass, ResidualForward, Scope
from elinvar.model.layers.linear import Linear
from elinvar.model.layers.mlp import Mlp
from elinvar.model.layers.router import Router
from elinvar.model.parallel import WHOLE

_PLAIN_ROUTER = Router()


class Routing(NamedTuple):
    routes: Rows
    logits: Rows
    """The router's, and after them that of a shared expert's gate."""


RouterForward: TypeAlias = Callable[[ForwardPass, Rows], Routing]
ExpertsForward: TypeAlias = Callable[[ForwardPass, Rows, Routing, Rows | None], Rows]
"""Takes whole rows. The residual and the result are this rank's columns."""


@dataclass(frozen=True)
class Latent:
    """Projections from the hidden size to the experts' narrower one, and back."""

    hidden_size: int
    bias: bool = False


@dataclass(frozen=True, kw_only=True)
class Moe:
    """Every rank has the whole router, and its own columns of every expert."""

    name: str = "mlp"
    """Empty if its tensors lie directly in the layer."""
    expert: Mlp
    """The shape of each."""
    experts: int
    top_k: int
    normalized: bool
    """Whether the weights of a token's experts add up to 1, before the router's scales."""
    router: Router = _PLAIN_ROUTER
    experts_name: str = "experts"
    shared: Mlp | None = None
    """An expert that every token passes through."""
    shared_gate: str | None = None
    """The module whose one output, through a sigmoid, weighs the shared expert."""
    latent: Latent | None = None

    cache = None
    context_products = 0

    def __post_init__(self) -> None:
        self.router.check(self.experts, self.top_k)
        assert not self.shared_gate or (self.shared and not self.latent and not self.router.bias)

    @property
    def hidden_size(self) -> int:
        return (self.latent or self.expert).hidden_size

    @property
    def parameters(self) -> int:
        return self.experts * self.expert.parameters + self._common_parameters

    @property
    def active_parameters(self) -> int:
        return self.top_k * self.expert.parameters + self._common_parameters

    @property
    def _common_parameters(self) -> int:
        shared = self.shared.parameters if self.shared else 0
        return shared + (2 * self.hidden_size * self.expert.hidden_size if self.latent else 0)

    def describe(self) -> Description:
        description: Description = {
            "kind": "moe",
            "name": self.name,
            "expert": self.expert.describe(),
            "experts": self.experts,
            "top_k": self.top_k,
            "normalized": self.normalized,
        }
        optional: Description = {
            "router": self.router != _PLAIN_ROUTER and self.router.describe(),
            "experts_name": self.experts_name != "experts" and self.experts_name,
            "shared": self.shared and self.shared.describe(),
            "shared_gate": self.shared_gate,
            "latent": self.latent and {"hidden_size": self.latent.hidden_size, "bias": self.latent.bias},
        }
        return description | {key: value for key, value in optional.items() if value}

    def load(self, scope: Scope) -> ResidualForward:
        route = self.load_router(scope)
        experts = self.load_experts(scope)
        return lambda run, x, residual: experts(run, x, route(run, x), residual)

    def load_router(self, scope: Scope) -> RouterForward:
        """The first half of `load`, for a model whose router and experts read different rows."""
        scope = self._own(scope)
        router = self.router
        modules = {scope.name(router.name): WHOLE.split(self.experts)}
        if self.shared_gate:
            modules[scope.name(self.shared_gate)] = WHOLE.split(1)
        projection = scope.weights.linear(modules, self.hidden_size, router.bias, min_bits=16)
        choice_bias, expert_scales = (
            scope.weights.vector(scope.name(name), self.experts) if name else None
            for name in (router.choice_bias, router.expert_scales)
        )

        def forward(run: ForwardPass, x: Rows) -> Routing:
            logits = projection(run.ops, x)
            routes = run.ops.route(
                logits,
                self.top_k,
                self.normalized,
                experts=self.experts,
                sigmoid=router.scoring == "sigmoid",
                choice_bias=choice_bias,
                groups=router.groups,
                top_groups=router.top_groups,
                epsilon=router.epsilon,
                scale=router.scale,
                expert_scales=expert_scales,
            )
            return Routing(routes, logits)

        return forward

    def load_experts(self, scope: Scope) -> ExpertsForward:
        """The second half of `load`."""
        scope = self._own(scope)
        routed = self._load_routed(scope)
        shared = self.shared.load(scope) if self.shared else None
        latent = scope.shard.split(self.expert.hidden_size)
        projections = self._load_latent(scope, self.latent) if self.latent else None

        def forward(run: ForwardPass, x: Rows, routing: Routing, residual: Rows | None) -> Rows:
            ops = run.ops
            routes, logits = routing
            if shared and self.shared_gate:
                return ops.mix_experts(routed(run, x, routes), routes, residual, shared(run, x, None), logits)
            if shared:
                residual = shared(run, x, residual)
            if not projections:
                return ops.mix_experts(routed(run, x, routes), routes, residual)
            narrow, widen = projections
            narrowed = run.gather(narrow(ops, x), latent)  # [tokens, latent]
            mixed = ops.mix_experts(routed(run, narrowed, routes), routes)
            return widen(ops, run.gather(mixed, latent), residual)

        return forward

    def _own(self, scope: Scope) -> Scope:
        return scope.within(self.name) if self.name else scope

    def _load_routed(self, scope: Scope) -> Callable[[ForwardPass, Rows, Rows], Rows]:
        """The function gives a row of this rank's columns for each of a token's experts."""
        expert = self.expert
        scopes = [scope.within(f"{self.experts_name}.{index}") for index in range(self.experts)]
        ups, downs = zip(*map(expert.load_projections, scopes), strict=True)
        intermediate = scope.shard.split(expert.intermediate_size)

        def forward(run: ForwardPass, x: Rows, routes: Rows) -> Rows:
            ops = run.ops
            matrices = [up.matrix for up in ups]
            activated = ops.expert_linear(x, routes, matrices, expert.activation, _biases(ups), expert.clamp)
            activated = run.gather(activated, intermediate)  # [tokens * top_k, intermediate]
            return ops.expert_linear(
                activated, routes, [down.matrix for down in downs], biases=_biases(downs)
            )

        return forward

    def _load_latent(self, scope: Scope, latent: Latent) -> tuple[Linear, Linear]:
        hidden_size = latent.hidden_size
        latent_size = self.expert.hidden_size
        narrow = {scope.name("fc1_latent_proj"): scope.shard.split(latent_size)}
        widen = {scope.name("fc2_latent_proj"): scope.shard.split(hidden_size)}
        # Every expert's input and output pass through these, and they are small beside the experts.
        return (
            scope.weights.linear(narrow, hidden_size, latent.bias, min_bits=8),
            scope.weights.linear(widen, latent_size, latent.bias, min_bits=8),
        )


def _biases(projections: Sequence[Linear]) -> list[Floats]:
    return [projection.bias for projection in projections if projection.bias is not None]
