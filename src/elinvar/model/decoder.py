"""The forward pass that every family shares."""

import math
from dataclasses import dataclass

import numpy as np

from elinvar.backend.base import Collective, Floats, Ops, PackedMatrix, Rows
from elinvar.model.config import DecoderConfig
from elinvar.model.shard import Shard, Split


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
    """One shard's part of a model. Only the first stage has the embedding, and the last the head."""

    config: DecoderConfig
    shard: Shard
    embedding: PackedMatrix | None
    layers: list[Layer]
    final_norm: Floats | None
    head: PackedMatrix | None

    def forward(self, ops: Ops, collective: Collective | None = None) -> Rows:
        """Each rank computes its `own` columns of every linear layer, and they are then joined."""
        config, shard, epsilon = self.config, self.shard, self.config.norm_epsilon

        def joined(own: Rows, split: Split) -> Rows:
            return ops.all_gather(own, split.sizes, collective) if collective and shard.ranks > 1 else own

        hidden, inner = shard.split(config.hidden_size), shard.split(config.intermediate_size)
        queries = shard.split_heads(config.kv_heads, config.heads * config.head_dim)
        angles = ops.rotary_angles(np.array(config.rotary.frequencies, np.float32), config.rotary.scale)
        if self.embedding:
            x = ops.embed(self.embedding)
        else:
            assert collective
            x = ops.receive(config.hidden_size, collective)
        own = ops.columns(x, hidden.own.start, hidden.own.stop) if shard.ranks > 1 else x

        for index, layer in enumerate(self.layers):
            qkv = layer.qkv(ops, ops.rms_norm(x, layer.attention_norm, epsilon))
            mixed = ops.attention(
                qkv, angles, index, len(queries.own) // config.head_dim, 1 / math.sqrt(config.head_dim)
            )
            if self.head and layer is self.layers[-1]:
                # Every key and value is stored by now, so the other rows have no further use.
                own, mixed = ops.output_rows(own), ops.output_rows(mixed)
            own = layer.attention_out(ops, joined(mixed, queries), residual=own)
            gated = layer.gate_up(ops, ops.rms_norm(joined(own, hidden), layer.mlp_norm, epsilon))
            own = layer.down(ops, joined(gated, inner), residual=own)
            x = joined(own, hidden)

        if self.head is None or self.final_norm is None:
            assert collective
            return ops.send(x, collective)
        return joined(
            ops.linear(ops.rms_norm(x, self.final_norm, epsilon), self.head), shard.split(config.vocab_size)
        )
