"""A second embedding, of which each layer gets a part of its own."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from elinvar.backend.base import Activation, Rows
from elinvar.model.layers.context import Description, ForwardPass, ResidualForward, Scope
from elinvar.model.parallel import WHOLE

TABLE = "model.embed_tokens_per_layer.weight"
_PROJECTION = "model.per_layer_model_projection"
_NORM = "model.per_layer_projection_norm.weight"


@dataclass(frozen=True, kw_only=True)
class PerLayerEmbedding:
    """For each layer, `(norm(projection(embedding) / sqrt(hidden)) + table[token] * sqrt(size)) / sqrt(2)`.

    Every shard has all of it. The table may hold half of the model's weights, and a token reads one row.
    """

    vocab_size: int
    hidden_size: int
    layers: int
    size: int
    """Of one layer's part."""
    epsilon: float

    @property
    def parameters(self) -> int:
        return (self.vocab_size + self.hidden_size) * self.layers * self.size

    def describe(self) -> Description:
        return {
            "vocab_size": self.vocab_size,
            "hidden_size": self.hidden_size,
            "layers": self.layers,
            "size": self.size,
            "epsilon": self.epsilon,
        }

    def load(self, scope: Scope) -> Callable[[ForwardPass, Rows], None]:
        """The function takes the tokens' embeddings, and sets the pass's `layer_input`."""
        width = self.layers * self.size
        table = scope.weights.table(TABLE, WHOLE.split(self.vocab_size), width)
        projection = scope.weights.linear({_PROJECTION: WHOLE.split(width)}, self.hidden_size, min_bits=8)
        # The factors need no passes of their own: dividing a norm's input only makes its epsilon count more.
        weight = scope.weights.vector(_NORM, self.size) * np.float32(math.sqrt(0.5))
        epsilon = self.epsilon * self.hidden_size

        def prepare(run: ForwardPass, x: Rows) -> None:
            ops = run.ops
            projected = projection(ops, x)  # [tokens, layers * size]
            embedded = ops.embed(table, math.sqrt(self.size / 2))

            def layer_input(index: int, gates: Rows) -> Rows:
                return ops.layer_input(gates, projected, embedded, index * self.size, weight, epsilon)

            run.layer_input = layer_input

        return prepare


@dataclass(frozen=True, kw_only=True)
class PerLayerInput:
    """`projection(activation(gate(x)) * embedding)`, with the layer's part of a `PerLayerEmbedding`."""

    index: int
    """Of its layer."""
    hidden_size: int
    size: int
    activation: Activation

    cache = None
    context_products = 0

    @property
    def parameters(self) -> int:
        return 2 * self.hidden_size * self.size

    @property
    def active_parameters(self) -> int:
        return self.parameters

    def describe(self) -> Description:
        return {
            "kind": "per_layer_input",
            "index": self.index,
            "hidden_size": self.hidden_size,
            "size": self.size,
            "activation": self.activation,
        }

    def load(self, scope: Scope) -> ResidualForward:
        # The gate is small, so every rank computes all of it and saves an exchange.
        gate = scope.weights.linear(
            {scope.name("per_layer_input_gate"): WHOLE.split(self.size)}, self.hidden_size, min_bits=8
        )
        outputs = {scope.name("per_layer_projection"): scope.shard.split(self.hidden_size)}
        projection = scope.weights.linear(outputs, self.size, min_bits=8)

        def forward(run: ForwardPass, x: Rows, residual: Rows | None) -> Rows:
            assert run.layer_input, "the decoder has no per-layer embedding"
            gated = run.layer_input(
                self.index, gate(run.ops, x, activation=self.activation)
            )  # [tokens, size]
            return projection(run.ops, gated, residual)  # [tokens, own hidden]

        return forward
