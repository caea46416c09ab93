"""Mamba-2: a short convolution, a selective state space for each head, and a gated norm."""

import math
from dataclasses import dataclass

import numpy as np

from elinvar.backend.base import Floats, Rows
from elinvar.errors import SetupError
from elinvar.model.cache_spec import RecurrentState
from elinvar.model.layers.context import Description, Forward, ForwardPass, ResidualForward, Scope
from elinvar.model.layers.linear import Linear
from elinvar.model.layers.recurrent import decay_rates
from elinvar.model.layers.weights import Part
from elinvar.model.parallel import WHOLE, Shard, Split
from elinvar.model.settings import Settings

_MAX_STEP = float(np.finfo(np.float32).max)


@dataclass(frozen=True, kw_only=True)
class Mamba2:
    """The heads of a group share a B and a C, and are normalized together.

    Ranks split it by groups. If there is one group, they split it by heads, and each computes B and C.
    """

    name: str
    hidden_size: int
    heads: int
    head_dim: int
    groups: int
    state_size: int
    taps: int
    norm_epsilon: float
    conv_bias: bool = True
    bias: bool = False
    """Whether the two projections have one."""
    step_limits: tuple[float, float] = (0.0, math.inf)

    context_products = 0

    def __post_init__(self) -> None:
        if self.heads % self.groups:
            raise SetupError(f"config.json has {self.heads} Mamba heads, no multiple of {self.groups} groups")

    @property
    def inner_size(self) -> int:
        return self.heads * self.head_dim

    @property
    def channels(self) -> int:
        """Those of the convolution: x, B and C."""
        return self.inner_size + 2 * self.groups * self.state_size

    @property
    def cache(self) -> RecurrentState:
        return RecurrentState(
            channels=self.channels,
            taps=self.taps,
            heads=self.heads,
            key_dim=self.state_size,
            value_dim=self.head_dim,
            units=self.heads if self.groups == 1 else self.groups,
            shared_channels=2 * self.state_size if self.groups == 1 else 0,
        )

    @property
    def parameters(self) -> int:
        return self.hidden_size * (2 * self.inner_size + self.channels + self.heads)

    @property
    def active_parameters(self) -> int:
        return self.parameters

    def describe(self) -> Description:
        return {
            "kind": "mamba2",
            "name": self.name,
            "hidden_size": self.hidden_size,
            "heads": self.heads,
            "head_dim": self.head_dim,
            "groups": self.groups,
            "state_size": self.state_size,
            "taps": self.taps,
            "norm_epsilon": self.norm_epsilon,
            "conv_bias": self.conv_bias,
            "bias": self.bias,
            "step_limits": [limit if math.isfinite(limit) else None for limit in self.step_limits],
        }

    def load(self, scope: Scope) -> ResidualForward:
        scope = scope.within(self.name)
        inner = self._split(scope.shard, self.inner_size)
        in_proj = self._load_in_proj(scope)
        scan = self._load_scan(scope)
        norm_weight = scope.weights.vector(scope.name("norm.weight"), self.inner_size)
        outputs = {scope.name("out_proj"): scope.shard.split(self.hidden_size)}
        out_proj = scope.weights.linear(outputs, self.inner_size, self.bias)
        group_size = self.inner_size // self.groups

        def gated_norm(run: ForwardPass, y: Rows, projected: Rows) -> Rows:
            """Whole rows, from this rank's."""
            ops = run.ops
            width = projected.width
            z_start = width - len(inner.own)
            if self.groups > 1 or inner.is_whole:
                weight = norm_weight[inner.own]
                own = ops.gated_norm(y, projected, z_start, weight, group_size, self.norm_epsilon, True)
                return run.gather(own, inner)
            # The sum of squares runs over every rank's heads.
            z = run.gather(ops.columns(projected, z_start, width), inner)
            return ops.gated_norm(
                run.gather(y, inner), z, 0, norm_weight, group_size, self.norm_epsilon, True
            )

        def forward(run: ForwardPass, x: Rows, residual: Rows | None) -> Rows:
            projected = in_proj(run.ops, x)  # [tokens, own x, B, C, dt and z]
            y = scan(run, projected)  # [tokens, own heads * head_dim]
            if scope.outputs_only:
                y = run.ops.output_rows(y)
                projected = run.ops.output_rows(projected)
            return out_proj(run.ops, gated_norm(run, y, projected), residual)  # [tokens, own hidden]

        return forward

    def _split(self, shard: Shard, size: int) -> Split:
        return shard.split_heads(self.cache.units, size)

    def _channel_splits(self, shard: Shard) -> list[tuple[int, Split]]:
        """For each of x, B and C, its first channel and its split."""
        size = self.groups * self.state_size
        by_group = self._split(shard, size) if self.groups > 1 else WHOLE.split(size)
        x = self._split(shard, self.inner_size)
        return [(0, x), (self.inner_size, by_group), (self.inner_size + size, by_group)]

    def _load_in_proj(self, scope: Scope) -> Linear:
        """It is stored as `[z, x, B, C, dt]`. Here z is last: the convolution reads the first columns."""
        z = (0, self._split(scope.shard, self.inner_size))
        xbc = [(self.inner_size + start, split) for start, split in self._channel_splits(scope.shard)]
        dt = (self.inner_size + self.channels, self._split(scope.shard, self.heads))
        outputs = self.inner_size + self.channels + self.heads
        parts = [
            Part(scope.name("in_proj"), outputs, split, range(start, start + split.total))
            for start, split in (*xbc, dt, z)
        ]
        return scope.weights.stacked(parts, self.hidden_size, self.bias)

    def _load_scan(self, scope: Scope) -> Forward:
        """The convolution and the recurrence, over this rank's columns."""
        slot = scope.slot
        assert slot
        splits = self._channel_splits(scope.shard)
        channels = np.concatenate([start + np.asarray(split.own) for start, split in splits])
        conv_weight = scope.weights.floats(scope.name("conv1d.weight"), (self.channels, self.taps))[channels]
        conv_bias = None
        if self.conv_bias:
            conv_bias = scope.weights.vector(scope.name("conv1d.bias"), self.channels)[channels]
        heads = self._split(scope.shard, self.heads).own
        groups = math.ceil(len(heads) * self.groups / self.heads)

        def of_own_heads(name: str) -> Floats:
            return scope.weights.vector(scope.name(name), self.heads)[heads]

        rates = decay_rates(of_own_heads("A_log"))
        step_bias = of_own_heads("dt_bias")
        skip = of_own_heads("D")

        def scan(run: ForwardPass, projected: Rows) -> Rows:
            xbc = run.ops.causal_conv(projected, slot, conv_weight, conv_bias, "silu")
            return run.ops.selective_scan(
                xbc, projected, slot, groups, rates, step_bias, skip, self.step_limits, len(channels)
            )

        return scan


def read_step_limits(settings: Settings) -> tuple[float, float]:
    """`time_step_limit`. Some JSON writers turn its usual upper end, infinity, into null."""
    given = settings.items("time_step_limit") or [0.0, math.inf]
    limits = [math.inf if limit is None else limit for limit in given]
    are_numbers = len(limits) == 2 and all(type(limit) in (int, float) for limit in limits)
    if not are_numbers or not 0 <= limits[0] <= limits[1] or limits[0] > _MAX_STEP:
        raise SetupError(
            f"time_step_limit in config.json must be a least and a greatest step, but is {repr(given)[:80]}"
        )
    return float(limits[0]), float(limits[1]) if limits[1] <= _MAX_STEP else math.inf
