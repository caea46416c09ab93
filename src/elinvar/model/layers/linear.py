"""A linear layer with its weights."""

from dataclasses import dataclass

from elinvar.backend.base import Activation, Floats, Ops, PackedMatrix, Rows


@dataclass(frozen=True)
class Linear:
    matrix: PackedMatrix
    bias: Floats | None = None

    def __call__(
        self, ops: Ops, x: Rows, residual: Rows | None = None, activation: Activation = "none"
    ) -> Rows:
        return ops.linear(x, self.matrix, self.bias, residual, activation)
