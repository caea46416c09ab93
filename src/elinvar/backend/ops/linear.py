"""Matrix products, and the routing of rows to experts."""

import itertools
from collections.abc import Sequence
from functools import reduce
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from elinvar.backend.graph import Rows
from elinvar.backend.ops.rows import RowOps
from elinvar.backend.weights import PANEL, Floats, PackedMatrix, stored_bias

Activation: TypeAlias = Literal["none", "silu", "gelu", "relu2", "gelu_erf", "relu", "tanh"]
"""`gelu` is the tanh form, `gelu_erf` the exact one, and `relu2` is ReLU, squared."""


class Clamp(NamedTuple):
    """Turns a gated SiLU into gpt-oss's: `gate * sigmoid(alpha * gate) * (value + 1)`, where gates are at
    most `limit`, and values are within it."""

    limit: float
    alpha: float


class LinearOps(RowOps):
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
        return self._product(x, None, [matrix], () if bias is None else [bias], activation, clamp, residual)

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
        return self._product(x, routes, matrices, biases, activation, clamp)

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

    def _product(
        self,
        x: Rows,
        routes: Rows | None,
        matrices: Sequence[PackedMatrix],
        biases: Sequence[Floats],
        activation: Activation,
        clamp: Clamp | None = None,
        residual: Rows | None = None,
        values: Rows | None = None,
    ) -> Rows:
        """`values` are gated by the products, as if they came from the same matrix."""
        first = matrices[0]
        if any(len(matrix.pieces) != len(first.pieces) for matrix in matrices):
            raise ValueError("the experts of a layer differ in format")
        if first.pieces:
            return self._product_of_pieces(x, routes, matrices, biases, activation, clamp, residual)
        return self._add(
            "linear",
            x.shape._replace(width=first.outputs, fanout=routes.width // 2 if routes else x.shape.fanout),
            {"x": x, "routes": routes, "residual": residual} | ({"values": values} if values else {}),
            matrices=list(matrices),
            gated=first.gated,
            bias=stored_bias(biases[0], first) if biases and not routes else None,
            expert_biases=_joined_biases(biases, first) if biases and routes else None,
            input_orders=_joined_orders(matrices),
            activation=activation,
            **_clamp_attributes(clamp),
        )

    def _product_of_pieces(
        self,
        x: Rows,
        routes: Rows | None,
        matrices: Sequence[PackedMatrix],
        biases: Sequence[Floats],
        activation: Activation,
        clamp: Clamp | None,
        residual: Rows | None,
    ) -> Rows:
        """A product for each piece. Together they give the bits of one matrix."""
        edges = itertools.accumulate((piece.outputs for piece in matrices[0].pieces), initial=0)
        pieces = [
            ([matrix.pieces[index] for matrix in matrices], [bias[start:stop] for bias in biases])
            for index, (start, stop) in enumerate(itertools.pairwise(edges))
        ]
        if matrices[0].gated:
            gates, ups = pieces
            values = self._product(x, routes, *ups, "none")
            return self._product(x, routes, *gates, activation, clamp, residual, values)
        joined = reduce(self.join_columns, [self._product(x, routes, *piece, activation) for piece in pieces])
        return self.scale(joined, 1.0, residual) if residual else joined


def _joined_orders(matrices: Sequence[PackedMatrix]) -> Floats | None:
    """Each matrix's order of inputs, one after another. Floats hold any index exactly."""
    if all(matrix.input_order is None for matrix in matrices):
        return None
    in_order = np.arange(matrices[0].inputs)
    orders = [in_order if matrix.input_order is None else matrix.input_order for matrix in matrices]
    return np.concatenate(orders).astype(np.float32)


def _clamp_attributes(clamp: Clamp | None) -> dict[str, float]:
    return {"limit": float(clamp.limit), "alpha": float(clamp.alpha)} if clamp else {}


def _joined_biases(biases: Sequence[Floats], matrix: PackedMatrix) -> Floats:
    """The experts' biases, one after another, each padded to whole panels."""
    stored = np.stack([stored_bias(bias, matrix) for bias in biases])  # [experts, stored outputs]
    return np.pad(stored, ((0, 0), (0, -stored.shape[1] % PANEL))).ravel()
