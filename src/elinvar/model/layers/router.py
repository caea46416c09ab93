"""The part of a mixture of experts that chooses a token's experts, and weighs them."""

from dataclasses import dataclass
from typing import Literal

from elinvar.errors import SetupError
from elinvar.model.layers.context import Description


@dataclass(frozen=True, kw_only=True)
class Router:
    """Names are those within the mixture. csrc/ops/route.cpp gives the arithmetic."""

    name: str = "gate"
    bias: bool = False
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    choice_bias: str | None = None
    """The tensor that is added to sigmoids to choose experts, but not to weigh them."""
    groups: int = 1
    top_groups: int = 1
    """A token's experts come from this many of the equal `groups`."""
    epsilon: float = 0.0
    """Is added to the sum by which weights are normalized."""
    scale: float = 1.0
    expert_scales: str | None = None
    """The tensor with a factor for each expert's weight."""

    def check(self, experts: int, top_k: int) -> None:
        if top_k > experts:
            raise SetupError(f"config.json sends each token to {top_k} of only {experts} experts")
        size, rest = divmod(experts, self.groups)
        if rest or (self.groups > 1 and size < 2):
            raise SetupError(
                f"n_group in config.json must divide {experts} experts into equal groups of two or more, "
                f"but is {self.groups}"
            )
        if self.top_groups > self.groups or self.top_groups * size < top_k:
            raise SetupError(
                f"topk_group in config.json must be from {-(-top_k // size)} to {self.groups}, "
                f"but is {self.top_groups}"
            )

    def describe(self) -> Description:
        return {
            "name": self.name,
            "bias": self.bias,
            "scoring": self.scoring,
            "choice_bias": self.choice_bias,
            "groups": self.groups,
            "top_groups": self.top_groups,
            "epsilon": self.epsilon,
            "scale": self.scale,
            "expert_scales": self.expert_scales,
        }
