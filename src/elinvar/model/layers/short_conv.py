"""LFM2's short convolution: each channel mixes its last few tokens, between two gates."""

from dataclasses import dataclass

from elinvar.backend.base import Rows
from elinvar.model.cache_spec import RecurrentState
from elinvar.model.layers.context import Description, ForwardPass, ResidualForward, Scope
from elinvar.model.layers.weights import Part


@dataclass(frozen=True, kw_only=True)
class ShortConv:
    """`out_proj(C * conv(B * x))`, where `B, C, x = in_proj(input)`. Ranks split it by channels."""

    name: str = "conv"
    hidden_size: int
    taps: int
    bias: bool = False
    """In both projections and in the convolution."""

    context_products = 0

    @property
    def cache(self) -> RecurrentState:
        return RecurrentState(self.hidden_size, self.taps, units=self.hidden_size)

    @property
    def parameters(self) -> int:
        return 4 * self.hidden_size * self.hidden_size

    @property
    def active_parameters(self) -> int:
        return self.parameters

    def describe(self) -> Description:
        return {
            "kind": "short_conv",
            "name": self.name,
            "hidden_size": self.hidden_size,
            "taps": self.taps,
            "bias": self.bias,
        }

    def load(self, scope: Scope) -> ResidualForward:
        scope = scope.within(self.name)
        weights = scope.weights
        slot = scope.slot
        assert slot
        size = self.hidden_size
        channels = scope.shard.split_heads(size, size)
        thirds = [range(start, start + size) for start in (0, size, 2 * size)]
        parts = [Part(scope.name("in_proj"), 3 * size, channels, rows) for rows in thirds]
        in_proj = weights.stacked(parts, size, self.bias)
        out_proj = weights.linear({scope.name("out_proj"): scope.shard.split(size)}, size, self.bias)
        conv = weights.floats(scope.name("conv.weight"), (size, 1, self.taps))[channels.own, 0]
        conv_bias = weights.vector(scope.name("conv.bias"), size)[channels.own] if self.bias else None

        def forward(run: ForwardPass, x: Rows, residual: Rows | None) -> Rows:
            bcx = in_proj(run.ops, x)  # [tokens, 3 * own channels]
            mixed = run.ops.causal_conv(bcx, slot, conv, conv_bias, "gated")  # [tokens, own channels]
            if scope.outputs_only:
                mixed = run.ops.output_rows(mixed)
            return out_proj(run.ops, run.gather(mixed, channels), residual)  # [tokens, own hidden]

        return forward
