"""Operations that treat each row by itself, without a matrix product."""

from elinvar.backend.graph import Rows, Shape
from elinvar.backend.ops.recorder import Recorder
from elinvar.backend.weights import Floats, PackedMatrix


class RowOps(Recorder):
    def embed(
        self,
        table: PackedMatrix,
        scale: float = 1.0,
        positions: PackedMatrix | None = None,
        first_position: int = 0,
    ) -> Rows:
        """Each token's row of the table, times `scale`, plus the row `first_position + position`."""
        offset = {"first_position": int(first_position)} if first_position else {}
        return self._add(
            "embed", Shape(table.inputs), {}, table=table, scale=float(scale), positions=positions, **offset
        )

    def norm(
        self,
        x: Rows,
        weight: Floats,
        epsilon: float,
        bias: Floats | None = None,
        residual: Rows | None = None,
    ) -> Rows:
        """An RMS norm, or with a bias a layer norm; then `+ residual`."""
        inputs = {"x": x, "residual": residual}
        return self._add("norm", x.shape, inputs, weight=weight, bias=bias, epsilon=float(epsilon))

    def scale(self, x: Rows, factor: float, residual: Rows | None = None) -> Rows:
        """`x * factor + residual`, rounded once."""
        return self._add("scale", x.shape, {"x": x, "residual": residual}, factor=float(factor))

    def layer_input(
        self, gates: Rows, projected: Rows, embedded: Rows, start: int, weight: Floats, epsilon: float
    ) -> Rows:
        """`gates * (norm(projected) + embedded)`, of as many columns from `start` as `gates` has.

        `projected` and `embedded` have every token's row, also where `gates` has only the output rows.
        """
        inputs = {"gates": gates, "projected": projected, "embedded": embedded}
        return self._add(
            "layer_input", gates.shape, inputs, start=int(start), weight=weight, epsilon=float(epsilon)
        )

    def soft_cap(self, x: Rows, cap: float) -> Rows:
        """`cap * tanh(x / cap)`"""
        return self._add("soft_cap", x.shape, {"x": x}, cap=float(cap))

    def output_rows(self, x: Rows) -> Rows:
        """The rows of the tokens that get logits."""
        return self._add("output_rows", Shape(x.width, outputs_only=True), {"x": x})

    def columns(self, x: Rows, start: int, stop: int) -> Rows:
        """`x[:, start:stop]`"""
        return self._add(
            "columns", x.shape._replace(width=stop - start), {"x": x}, start=int(start), stop=int(stop)
        )

    def join_columns(self, left: Rows, right: Rows) -> Rows:
        shape = left.shape._replace(width=left.width + right.width)
        return self._add("join_columns", shape, {"left": left, "right": right})
