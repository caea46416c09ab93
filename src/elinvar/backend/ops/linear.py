"""Matrix products, and the routing of rows to experts."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

from elinvar.backend.graph import Rows
from elinvar.backend.ops.recorder import Recorder
from elinvar.backend.weights import Floats, PackedMatrix, stored_bias

Activation: TypeAlias = Literal["none", "silu", "gelu"]
"""`gelu` is the tanh form."""


class LinearOps(Recorder):
    def linear(
        self,
        x: Rows,
        matrix: PackedMatrix,
        bias: Floats | None = None,
        residual: Rows | None = None,
        activation: Activation = "none",
    ) -> Rows:
        """`x @ matrix.T + bias`, activated (if gated: the gates, times the values), `+ residual`."""
        shape = x.shape._replace(width=matrix.outputs)
        inputs = {"x": x, "routes": None, "residual": residual}
        if bias is not None:
            bias = stored_bias(bias, matrix)
        return self._add(
            "linear", shape, inputs, matrices=[matrix], gated=matrix.gated, bias=bias, activation=activation
        )

    def route(self, logits: Rows, top_k: int, normalized: bool) -> Rows:
        """Each token's `top_k` best experts, ties going to the lower index, and then their weights: the
        softmax over all experts, or if `normalized` over those."""
        shape = logits.shape._replace(width=2 * top_k)
        return self._add("route", shape, {"logits": logits}, top_k=int(top_k), normalized=bool(normalized))

    def expert_linear(
        self, x: Rows, routes: Rows, matrices: Sequence[PackedMatrix], activation: Activation = "none"
    ) -> Rows:
        """A row for each of a token's experts. `x` has those rows already, or one for each token."""
        first = matrices[0]
        shape = x.shape._replace(width=first.outputs, fanout=routes.width // 2)
        inputs = {"x": x, "routes": routes, "residual": None}
        return self._add(
            "linear",
            shape,
            inputs,
            matrices=list(matrices),
            gated=first.gated,
            bias=None,
            activation=activation,
        )

    def mix_experts(self, results: Rows, routes: Rows, residual: Rows | None = None) -> Rows:
        """`residual`, plus each expert's weighted row in the order of their indices."""
        inputs = {"results": results, "routes": routes, "residual": residual}
        return self._add("mix_experts", routes.shape._replace(width=results.width), inputs)
