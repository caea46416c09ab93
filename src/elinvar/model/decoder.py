"""The forward pass that every family shares."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import numpy as np

from elinvar.backend.base import Collective, Ops, PackedMatrix, Rows
from elinvar.model.config import DecoderConfig
from elinvar.model.layers import Join, Layer, Norm
from elinvar.model.parallel import Shard, Split

_Block: TypeAlias = Callable[[Rows | None], Rows]
"""Computes this rank's columns of attention's or the MLP's output, plus a residual."""


@dataclass(frozen=True)
class Decoder:
    """One shard's part of a model. Only the first stage has the embedding, and the last the head."""

    config: DecoderConfig
    shard: Shard
    embedding: PackedMatrix | None
    positions: PackedMatrix | None
    layers: list[Layer]
    final_norm: Norm | None
    head: PackedMatrix | None

    def forward(self, ops: Ops, collective: Collective | None = None) -> Rows:
        """Each rank computes its own columns of every linear layer, and they are then joined."""
        config, shard = self.config, self.shard

        def join(own: Rows, split: Split) -> Rows:
            return ops.all_gather(own, split.sizes, collective) if collective and shard.ranks > 1 else own

        if self.embedding:
            x = ops.embed(self.embedding, config.embedding_scale, self.positions)
        else:
            assert collective
            x = ops.receive(config.hidden_size, collective)
        x = self._run_layers(ops, x, join)
        if self.head is None or self.final_norm is None:
            assert collective
            return ops.send(x, collective)
        logits = ops.linear(self.final_norm(ops, x), self.head)
        return join(
            ops.soft_cap(logits, config.logit_cap) if config.logit_cap else logits,
            shard.split(config.vocab_size),
        )

    def _run_layers(self, ops: Ops, x: Rows, join: Join) -> Rows:
        config, shard = self.config, self.shard
        hidden = shard.split(config.hidden_size)
        queries = shard.split_heads(config.kv_heads, config.heads * config.head_dim)
        angles = {
            rotary: ops.rotary_angles(np.array(rotary.frequencies, np.float32), rotary.scale)
            if rotary
            else None
            for rotary in dict.fromkeys(layer.rotary for layer in self.layers)
        }

        def add(block: _Block, residual: Rows, post_norm: Norm | None) -> tuple[Rows, Rows]:
            """The sum, and the next residual: its own columns, unless a norm needs them all."""
            if post_norm:
                total = post_norm(ops, join(block(None), hidden), residual)
                return total, total
            own = block(residual)
            return join(own, hidden), own

        residual = (
            x if shard.ranks == 1 or config.post_norms else ops.columns(x, hidden.own.start, hidden.own.stop)
        )
        for layer in self.layers:
            mixed = ops.attention(
                layer.qkv(ops, layer.attention_norm(ops, x)), angles[layer.rotary], layer.attention
            )
            if self.head and layer is self.layers[-1]:
                # Every key and value is stored by now, so the other rows have no further use.
                residual, mixed = ops.output_rows(residual), ops.output_rows(mixed)
            x, residual = add(
                partial(layer.attention_out, ops, join(mixed, queries)), residual, layer.after_attention
            )
            x, residual = add(
                partial(layer.mlp, ops, layer.mlp_norm(ops, x), join), residual, layer.after_mlp
            )
        return x
