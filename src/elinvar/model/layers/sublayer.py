"""The residual connection that layers are made of."""

from dataclasses import dataclass
from typing import Protocol, TypeAlias

from elinvar.backend.base import Rows
from elinvar.model.cache_spec import CacheSpec
from elinvar.model.layers.context import Description, Forward, ForwardPass, ResidualForward, Scope
from elinvar.model.layers.norm import Norm


class Mixer(Protocol):
    """The body of a sublayer. Attention mixes tokens, and an MLP mixes a token's dimensions."""

    @property
    def cache(self) -> CacheSpec | None:
        """The state that it keeps. If it keeps any, it is loaded with a `Scope.slot`."""

    @property
    def parameters(self) -> int:
        """Weights in its matrices."""

    @property
    def active_parameters(self) -> int:
        """Those that one token is multiplied by."""

    @property
    def context_products(self) -> int:
        """One token's multiply-adds for each position before it."""

    def describe(self) -> Description: ...

    def load(self, scope: Scope) -> ResidualForward:
        """The function takes whole rows. The residual and the result are this rank's columns."""


@dataclass(frozen=True)
class Sublayer:
    """`x + mixer(norm(x))`, or `x + post_norm(mixer(norm(x)))`."""

    norm: Norm
    mixer: Mixer
    post_norm: Norm | None = None

    def describe(self) -> Description:
        return {
            "norm": self.norm.describe(),
            "mixer": self.mixer.describe(),
            "post_norm": self.post_norm and self.post_norm.describe(),
        }

    def load(self, scope: Scope) -> Forward:
        norm = self.norm.load(scope)
        mixer = self.mixer.load(scope)
        post_norm = self.post_norm.load(scope) if self.post_norm else None
        hidden = scope.shard.split(self.norm.size)

        def forward(run: ForwardPass, x: Rows) -> Rows:
            normed = norm(run, x, None)
            residual = run.ops.output_rows(x) if scope.outputs_only else x
            if post_norm:
                mixed = run.gather(mixer(run, normed, None), hidden)
                return post_norm(run, mixed, residual)
            return run.gather(mixer(run, normed, run.own_columns(residual, hidden)), hidden)

        return forward


Layer: TypeAlias = tuple[Sublayer, ...]
"""The sublayers whose tensors lie under one `model.layers.N`, in order."""
