"""Normalization over each row."""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from elinvar.backend.base import Floats
from elinvar.model.layers.context import Description, ResidualForward, Scope


@dataclass(frozen=True)
class RmsNorm:
    name: str | None
    """None for a norm without a weight."""
    size: int
    epsilon: float
    offset: float = 0.0
    """Added to the stored weight."""

    def describe(self) -> Description:
        return {
            "kind": "rms_norm",
            "name": self.name,
            "size": self.size,
            "epsilon": self.epsilon,
            "offset": self.offset,
        }

    def load_weight(self, scope: Scope) -> Floats:
        if self.name is None:
            return np.ones(self.size, np.float32)
        weight = scope.weights.vector(scope.name(f"{self.name}.weight"), self.size)
        return weight + np.float32(self.offset) if self.offset else weight

    def load(self, scope: Scope) -> ResidualForward:
        weight = self.load_weight(scope)
        return lambda run, x, residual: run.ops.norm(x, weight, self.epsilon, None, residual)


@dataclass(frozen=True)
class LayerNorm:
    """Subtracts the mean too."""

    name: str
    size: int
    epsilon: float
    bias: bool = True

    def describe(self) -> Description:
        description = {"kind": "layer_norm", "name": self.name, "size": self.size, "epsilon": self.epsilon}
        return description if self.bias else description | {"bias": False}

    def load(self, scope: Scope) -> ResidualForward:
        weight = scope.weights.vector(scope.name(f"{self.name}.weight"), self.size)
        bias = np.zeros(self.size, np.float32)
        if self.bias:
            bias = scope.weights.vector(scope.name(f"{self.name}.bias"), self.size)
        return lambda run, x, residual: run.ops.norm(x, weight, self.epsilon, bias, residual)


Norm: TypeAlias = RmsNorm | LayerNorm
