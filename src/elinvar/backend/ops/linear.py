"""Matrix products, and the routing of rows to experts."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from elinvar.backend.graph import Rows
from elinvar.backend.ops.recorder import Recorder
from elinvar.backend.weights import PANEL, Floats, PackedMatrix, stored_bias

Activation: TypeAlias = Literal["none", "silu", "gelu", "relu2"]
"""`gelu` is the tanh form, and `relu2` is ReLU, squared."""


class Clamp(NamedTuple):
    """Turns a gated SiLU into gpt-oss's: `gate * sigmoid(alpha * gate) * (value + 1)`, where gates are at
    most `limit`, and values are within it."""

    limit: float
    alpha: float


class LinearOps(Recorder):
    def linear(
        self,
        x: Rows,
        matrix: PackedMatrix,
        bias: Floats | None = None,
        residual: Rows | None = None,
        activation: Activation = "none",
        clamp: Clamp | None = None,
    ) -> Rows:
        """`x @ matrix.T + bias`, activated (if gated: the gates, times the values), `+ residual`."""
        return self._add(
            "linear",
            x.shape._replace(width=matrix.outputs),
            {"x": x, "routes": None, "residual": residual},
            matrices=[matrix],
            gated=matrix.gated,
            bias=None if bias is None else stored_bias(bias, matrix),
            activation=activation,
            **_clamp_attributes(clamp),
        )

    def route(
        self,
        logits: Rows,
        top_k: int,
        normalized: bool,
        *,
        experts: int | None = None,
        sigmoid: bool = False,
        choice_bias: Floats | None = None,
        groups: int = 1,
        top_groups: int = 1,
        epsilon: float = 0.0,
        scale: float = 1.0,
        expert_scales: Floats | None = None,
    ) -> Rows:
        """Each token's `top_k` best experts, ties going to the lower index, and then their weights: the
        softmax over all experts, or if `normalized` over those.

        Only the first `experts` logits count. csrc/ops/route.cpp describes the other settings.
        """
        is_grouped = (groups, top_groups) != (1, 1)
        return self._add(
            "route",
            logits.shape._replace(width=2 * top_k),
            {"logits": logits},
            top_k=int(top_k),
            normalized=bool(normalized),
            experts=None if experts == logits.width else experts,
            sigmoid=sigmoid or None,
            choice_bias=choice_bias,
            groups=groups if is_grouped else None,
            top_groups=top_groups if is_grouped else None,
            epsilon=float(epsilon) or None,
            scale=None if scale == 1 else float(scale),
            expert_scales=expert_scales,
        )

    def expert_linear(
        self,
        x: Rows,
        routes: Rows,
        matrices: Sequence[PackedMatrix],
        activation: Activation = "none",
        biases: Sequence[Floats] = (),
        clamp: Clamp | None = None,
    ) -> Rows:
        """A row for each of a token's experts. `x` has those rows already, or one for each token."""
        first = matrices[0]
        return self._add(
            "linear",
            x.shape._replace(width=first.outputs, fanout=routes.width // 2),
            {"x": x, "routes": routes, "residual": None},
            matrices=list(matrices),
            gated=first.gated,
            bias=None,
            expert_biases=_joined_biases(biases, first) if biases else None,
            activation=activation,
            **_clamp_attributes(clamp),
        )

    def mix_experts(
        self,
        results: Rows,
        routes: Rows,
        residual: Rows | None = None,
        shared: Rows | None = None,
        gate: Rows | None = None,
    ) -> Rows:
        """`residual + sigmoid(gate[:, -1]) * shared`, plus each expert's weighted row in the order of their
        indices."""
        inputs = {"results": results, "routes": routes, "residual": residual, "shared": shared, "gate": gate}
        return self._add("mix_experts", routes.shape._replace(width=results.width), inputs)


def _clamp_attributes(clamp: Clamp | None) -> dict[str, float]:
    return {"limit": float(clamp.limit), "alpha": float(clamp.alpha)} if clamp else {}


def _joined_biases(biases: Sequence[Floats], matrix: PackedMatrix) -> Floats:
    """The experts' biases, one after another, each padded to whole panels."""
    stored = np.stack([stored_bias(bias, matrix) for bias in biases])  # [experts, stored outputs]
    return np.pad(stored, ((0, 0), (0, -stored.shape[1] % PANEL))).ravel()
