"""A linear layer with its weights."""

from dataclasses import dataclass

from elinvar.backend.base import Activation, Floats, Ops, PackedMatrix, Rows
from elinvar.backend.ops.linear import Clamp


@dataclass(frozen=True)
class Linear:
    matrix: PackedMatrix
    bias: Floats | None = None

    def __call__(
        self,
        ops: Ops,
        x: Rows,
        residual: Rows | None = None,
        activation: Activation = "none",
        clamp: Clamp | None = None,
    ) -> Rows:
        return ops.linear(x, self.matrix, self.bias, residual, activation, clamp)
