"""What turns a text's pooled row into its vector or its score. None of it is quantized."""

import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from elinvar.backend.base import Activation, Rows
from elinvar.model.layers.context import Description, Forward, ForwardPass, Scope
from elinvar.model.layers.embedding import Embedding, LmHead
from elinvar.model.layers.linear import Linear
from elinvar.model.layers.norm import Norm
from elinvar.model.layers.weights import Part
from elinvar.model.names import EMBEDDING, HEAD
from elinvar.model.parallel import WHOLE

_UNQUANTIZED_BITS = 16
# PyTorch divides by a length of at least this.
_LEAST_LENGTH = 1e-12


class HeadLayer(Protocol):
    @property
    def outputs(self) -> int: ...

    def describe(self) -> Description: ...

    def load(self, scope: Scope) -> Forward: ...


@dataclass(frozen=True)
class Dense:
    """`activation(linear(x))`, and with a residual `+ x`."""

    name: str
    inputs: int
    outputs: int
    bias: bool = True
    activation: Activation = "none"
    residual: str | None = None
    """The name of the matrix that gives `x` the result's width. It is read only if the two differ."""

    def describe(self) -> Description:
        return {
            "kind": "dense",
            "name": self.name,
            "inputs": self.inputs,
            "outputs": self.outputs,
            "bias": self.bias,
            "activation": self.activation,
            "residual": self.residual,
        }

    def load(self, scope: Scope) -> Forward:
        linear = self._load_linear(scope, self.name, self.bias)
        projection = None
        if self.residual and self.inputs != self.outputs:
            projection = self._load_linear(scope, self.residual, bias=False)

        def forward(run: ForwardPass, x: Rows) -> Rows:
            residual = projection(run.ops, x) if projection else x
            return linear(run.ops, x, residual if self.residual else None, self.activation)

        return forward

    def _load_linear(self, scope: Scope, name: str, bias: bool) -> Linear:
        rows = {name: WHOLE.split(self.outputs)}
        return scope.weights.linear(rows, self.inputs, bias, min_bits=_UNQUANTIZED_BITS)


@dataclass(frozen=True)
class HeadNorm:
    norm: Norm

    @property
    def outputs(self) -> int:
        return self.norm.size

    def describe(self) -> Description:
        return self.norm.describe()

    def load(self, scope: Scope) -> Forward:
        norm = self.norm.load(scope)
        return lambda run, x: norm(run, x, None)


@dataclass(frozen=True)
class UnitLength:
    """Scales a row to length 1, for a model that goes on from there."""

    outputs: int

    def describe(self) -> Description:
        return {"kind": "unit_length", "outputs": self.outputs}

    def load(self, scope: Scope) -> Forward:
        weight = np.full(self.outputs, 1 / math.sqrt(self.outputs), np.float32)
        return lambda run, x: run.ops.norm(x, weight, _LEAST_LENGTH * _LEAST_LENGTH / self.outputs)


@dataclass(frozen=True)
class Truncation:
    """Keeps a row's first dimensions."""

    outputs: int

    def describe(self) -> Description:
        return {"kind": "truncation", "outputs": self.outputs}

    def load(self, scope: Scope) -> Forward:
        return lambda run, x: run.ops.columns(x, 0, self.outputs)


@dataclass(frozen=True, kw_only=True)
class AnswerLogit:
    """A language model's logit for one token, less that for another. Only their rows are loaded."""

    lm_head: LmHead
    embedding: Embedding
    yes: int
    no: int | None

    outputs = 1

    def describe(self) -> Description:
        return {"kind": "answer_logit", "yes": self.yes, "no": self.no}

    def load(self, scope: Scope) -> Forward:
        tokens = [self.yes] if self.no is None else [self.yes, self.no]
        module = (EMBEDDING if self.lm_head.tied else HEAD).removesuffix(".weight")
        rows = Part(module, self.embedding.vocab_size, WHOLE.split(len(tokens)), tokens)
        matrix = scope.weights.stacked([rows], self.embedding.hidden_size, min_bits=_UNQUANTIZED_BITS).matrix

        def forward(run: ForwardPass, x: Rows) -> Rows:
            logits = self.lm_head.forward(matrix, run, x)  # [texts, 1 or 2]
            if self.no is None:
                return logits
            return run.ops.scale(run.ops.columns(logits, 1, 2), -1.0, run.ops.columns(logits, 0, 1))

        return forward
