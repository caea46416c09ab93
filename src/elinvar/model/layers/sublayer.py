"""The residual connection that layers are made of."""

from collections.abc import Callable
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

    norm: Norm | None
    """If None, there must be a `post_norm`."""
    mixer: Mixer
    post_norm: Norm | None = None
    scale: float = 1.0
    """Multiplies what is added to `x`."""
    scalar: str | None = None
    """The name of a tensor of one value, which multiplies the sum."""

    def describe(self) -> Description:
        description: Description = {
            "norm": self.norm and self.norm.describe(),
            "mixer": self.mixer.describe(),
            "post_norm": self.post_norm and self.post_norm.describe(),
        }
        if self.scale != 1.0:
            description["scale"] = self.scale
        if self.scalar:
            description["scalar"] = self.scalar
        return description

    def load(self, scope: Scope) -> Forward:
        norm = self.norm.load(scope) if self.norm else None
        add_branch = self._load_branch(scope)
        scalar = scope.weights.vector(scope.name(self.scalar), 1).item() if self.scalar else 1.0

        def forward(run: ForwardPass, x: Rows) -> Rows:
            normed = norm(run, x, None) if norm else x
            total = add_branch(run, normed, run.ops.output_rows(x) if scope.outputs_only else x)
            return total if scalar == 1.0 else run.ops.scale(total, scalar)

        return forward

    def _load_branch(self, scope: Scope) -> Callable[[ForwardPass, Rows, Rows], Rows]:
        """All that follows the first norm. It takes whole rows and a whole residual."""
        mixer = self.mixer.load(scope)
        post_norm = self.post_norm.load(scope) if self.post_norm else None
        sized = self.norm or self.post_norm
        assert sized, "a sublayer needs a norm"
        hidden = scope.shard.split(sized.size)

        def forward(run: ForwardPass, x: Rows, residual: Rows) -> Rows:
            if not post_norm and self.scale == 1.0:
                return run.gather(mixer(run, x, run.own_columns(residual, hidden)), hidden)
            mixed = run.gather(mixer(run, x, None), hidden)
            if post_norm and self.scale == 1.0:
                return post_norm(run, mixed, residual)
            return run.ops.scale(post_norm(run, mixed, None) if post_norm else mixed, self.scale, residual)

        return forward


Layer: TypeAlias = tuple[Sublayer, ...]
"""The sublayers whose tensors lie under one `model.layers.N`, in order."""
