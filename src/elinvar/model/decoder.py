"""The forward pass that every family shares."""

import math
from dataclasses import dataclass

import numpy as np

from elinvar.backend.base import Floats, Ops, PackedMatrix, Rows
from elinvar.model.config import DecoderConfig


@dataclass(frozen=True)
class Linear:
    matrix: PackedMatrix
    bias: Floats | None = None

    def __call__(self, ops: Ops, x: Rows, residual: Rows | None = None) -> Rows:
        return ops.linear(x, self.matrix, self.bias, residual)


@dataclass(frozen=True)
class Layer:
    attention_norm: Floats
    qkv: Linear
    attention_out: Linear
    mlp_norm: Floats
    gate_up: Linear
    down: Linear


@dataclass(frozen=True)
class Decoder:
    config: DecoderConfig
    embedding: PackedMatrix
    layers: list[Layer]
    final_norm: Floats
    head: PackedMatrix

    def forward(self, ops: Ops) -> Rows:
        config, epsilon = self.config, self.config.norm_epsilon
        angles = ops.rotary_angles(np.array(config.rotary.frequencies, np.float32), config.rotary.scale)
        x = ops.embed(self.embedding)
        for index, layer in enumerate(self.layers):
            qkv = layer.qkv(ops, ops.rms_norm(x, layer.attention_norm, epsilon))
            mixed = ops.attention(qkv, angles, index, config.heads, 1 / math.sqrt(config.head_dim))
            if layer is self.layers[-1]:
                # Every key and value is stored by now, so the other rows have no further use.
                x, mixed = ops.output_rows(x), ops.output_rows(mixed)
            x = layer.attention_out(ops, mixed, residual=x)
            hidden = layer.gate_up(ops, ops.rms_norm(x, layer.mlp_norm, epsilon))
            x = layer.down(ops, hidden, residual=x)
        return ops.linear(ops.rms_norm(x, self.final_norm, epsilon), self.head)
