"""Operations with a state of fixed size for each sequence. `Span` says where they read and write it.

They run token by token, in prefill too, since the chunked forms round differently.
"""

import math
from typing import Literal

import numpy as np

from elinvar.backend.graph import Rows, Shape
from elinvar.backend.ops.recorder import Recorder
from elinvar.backend.spans import CacheSlot, StateShape
from elinvar.backend.weights import Floats


class RecurrentOps(Recorder):
    def causal_conv(
        self, x: Rows, slot: CacheSlot, weight: Floats, bias: Floats | None, kind: Literal["silu", "gated"]
    ) -> Rows:
        """A depthwise convolution over each sequence's last tokens. `weight` is `[channels, taps]`.

        `silu` gives `silu(conv(x))` of the first `channels` columns of `x`.
        `gated` takes the columns `[B, C, x]`, and gives `C * conv(B * x)`.
        """
        shape = Shape(self._cache(slot.group, StateShape).channels)
        by_tap = np.ascontiguousarray(weight.T).reshape(-1)
        return self._add(
            "causal_conv", shape, {"x": x}, **slot._asdict(), weight=by_tap, bias=bias, kind=kind
        )

    def delta_rule(
        self,
        qkv: Rows,
        gates: Rows,
        slot: CacheSlot,
        key_heads: int,
        rates: Floats,
        step_bias: Floats,
        gate_start: int = 0,
    ) -> Rows:
        """The gated delta rule. It gives `[tokens, heads * value_dim]`.

        `qkv` has `key_heads` queries, as many keys, and a value for each head. Consecutive heads share a
        query and a key, which are normalized here. From `gate_start` on, `gates` has the columns
        `[b, a]`, one of each for a head. `rates` is `-exp(A_log)`.

            S *= exp(rate * softplus(a + step_bias));  S += k (sigmoid(b) * (v - S'k))';  o = S'q
        """
        return self._add(
            "delta_rule",
            self._head_values(slot),
            {"x": qkv, "gates": gates},
            **slot._asdict(),
            key_heads=int(key_heads),
            gate_start=int(gate_start),
            rates=rates,
            step_bias=step_bias,
        )

    def selective_scan(
        self,
        xbc: Rows,
        steps: Rows,
        slot: CacheSlot,
        groups: int,
        rates: Floats,
        step_bias: Floats,
        skip: Floats,
        limits: tuple[float, float] = (0.0, math.inf),
        step_start: int = 0,
    ) -> Rows:
        """Mamba-2's recurrence. It gives `[tokens, heads * value_dim]`.

        `xbc` has an x for each head, then a B and a C of `key_dim` for each group of consecutive heads.
        From `step_start` on, `steps` has a column for each head.
        `rates` is `-exp(A_log)`, and `skip` is D.

            dt = clip(softplus(step + step_bias), *limits);  S = S * exp(rate * dt) + B (dt * x)';
            y = S'C + skip * x
        """
        return self._add(
            "selective_scan",
            self._head_values(slot),
            {"x": xbc, "gates": steps},
            **slot._asdict(),
            key_heads=int(groups),
            gate_start=int(step_start),
            rates=rates,
            step_bias=step_bias,
            skip=skip,
            min_step=float(limits[0]),
            max_step=float(limits[1]),
        )

    def gated_norm(
        self,
        x: Rows,
        gate: Rows,
        gate_start: int,
        weight: Floats,
        size: int,
        epsilon: float,
        gate_first: bool,
    ) -> Rows:
        """An RMS norm of each run of `size` columns, gated by `z = gate[:, gate_start:][:, :x.width]`.

        It gives `norm(x) * weight * silu(z)`, or with `gate_first`, `norm(x * silu(z)) * weight`.
        `weight` is as wide as `x`.
        """
        return self._add(
            "gated_norm",
            x.shape,
            {"x": x, "gate": gate},
            gate_start=int(gate_start),
            weight=weight,
            size=int(size),
            epsilon=float(epsilon),
            gate_first=bool(gate_first),
        )

    def _head_values(self, slot: CacheSlot) -> Shape:
        state = self._cache(slot.group, StateShape)
        return Shape(state.heads * state.value_dim)
