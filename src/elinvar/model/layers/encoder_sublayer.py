"""The residual connection that an encoder's layers are made of."""

from dataclasses import dataclass
from typing import TypeAlias

from elinvar.backend.base import Rows
from elinvar.model.layers.context import Description, Forward, ForwardPass, Scope
from elinvar.model.layers.norm import Norm
from elinvar.model.layers.sublayer import Mixer


@dataclass(frozen=True)
class EncoderSublayer:
    """`sum_norm(x + post_norm(mixer(norm(x))))`, with whichever norms it has."""

    mixer: Mixer
    norm: Norm | None = None
    post_norm: Norm | None = None
    sum_norm: Norm | None = None

    def describe(self) -> Description:
        return {
            "norm": self.norm and self.norm.describe(),
            "mixer": self.mixer.describe(),
            "post_norm": self.post_norm and self.post_norm.describe(),
            "sum_norm": self.sum_norm and self.sum_norm.describe(),
        }

    def load(self, scope: Scope) -> Forward:
        norm = self.norm.load(scope) if self.norm else None
        mixer = self.mixer.load(scope)
        post_norm = self.post_norm.load(scope) if self.post_norm else None
        sum_norm = self.sum_norm.load(scope) if self.sum_norm else None

        def forward(run: ForwardPass, x: Rows) -> Rows:
            residual = run.ops.pool(x, "first") if scope.first_only else x
            normed = norm(run, x, None) if norm else x
            if post_norm:
                total = post_norm(run, mixer(run, normed, None), residual)
            else:
                total = mixer(run, normed, residual)
            return sum_norm(run, total, None) if sum_norm else total

        return forward


EncoderLayer: TypeAlias = tuple[EncoderSublayer, EncoderSublayer]
"""Attention, and then an MLP."""
