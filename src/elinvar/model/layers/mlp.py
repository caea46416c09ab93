"""The feed-forward network."""

from dataclasses import dataclass

from elinvar.backend.base import Activation, Rows
from elinvar.backend.ops.linear import Clamp
from elinvar.model.layers.context import Description, ForwardPass, ResidualForward, Scope
from elinvar.model.layers.linear import Linear

_LLAMA_MODULES = ("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True, kw_only=True)
class Mlp:
    """`down(activation(gate(x)) * up(x))`, or without gates `down(activation(up(x)))`."""

    name: str = "mlp"
    hidden_size: int
    intermediate_size: int
    activation: Activation
    gated: bool = True
    bias: bool = False
    clamp: Clamp | None = None
    modules: tuple[str, str, str] = _LLAMA_MODULES
    """The names of the gate, up and down projections."""

    cache = None
    context_products = 0

    @property
    def parameters(self) -> int:
        return (3 if self.gated else 2) * self.hidden_size * self.intermediate_size

    @property
    def active_parameters(self) -> int:
        return self.parameters

    def describe(self) -> Description:
        description: Description = {
            "kind": "mlp",
            "name": self.name,
            "hidden_size": self.hidden_size,
            "intermediate_size": self.intermediate_size,
            "activation": self.activation,
            "gated": self.gated,
            "bias": self.bias,
        }
        if self.clamp:
            description["clamp"] = {"limit": self.clamp.limit, "alpha": self.clamp.alpha}
        if self.modules != _LLAMA_MODULES:
            description["modules"] = list(self.modules)
        return description

    def load_projections(self, scope: Scope) -> tuple[Linear, Linear]:
        """The up projection, fused with any gates, and the down projection."""
        intermediate = scope.shard.split(self.intermediate_size)
        gate, up, down = self.modules
        modules = (gate, up) if self.gated else (up,)
        inputs = {scope.name(module): intermediate for module in modules}
        up_proj = scope.weights.linear(inputs, self.hidden_size, self.bias, self.gated)
        # Early down projections write the few huge activations that all later layers lean on.
        min_bits = 8 if scope.is_early else 4
        outputs = {scope.name(down): scope.shard.split(self.hidden_size)}
        down_proj = scope.weights.linear(outputs, self.intermediate_size, self.bias, min_bits=min_bits)
        return up_proj, down_proj

    def load(self, scope: Scope) -> ResidualForward:
        up_proj, down_proj = self.load_projections(scope.within(self.name))
        intermediate = scope.shard.split(self.intermediate_size)

        def forward(run: ForwardPass, x: Rows, residual: Rows | None) -> Rows:
            activated = up_proj(run.ops, x, None, self.activation, self.clamp)  # [tokens, own intermediate]
            return down_proj(run.ops, run.gather(activated, intermediate), residual)  # [tokens, own hidden]

        return forward
