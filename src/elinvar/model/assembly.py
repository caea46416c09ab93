"""Asks for one shard's weights, and puts its decoder together."""

import math
from dataclasses import dataclass, replace

import numpy as np

from elinvar.backend.base import Attention, Floats
from elinvar.model.config import DecoderConfig
from elinvar.model.decoder import Decoder
from elinvar.model.layers import Experts, Layer, Mlp, Norm
from elinvar.model.loading.weights import Weights
from elinvar.model.names import EMBEDDING, HEAD
from elinvar.model.parallel import WHOLE, Shard


@dataclass(frozen=True)
class Assembly:
    config: DecoderConfig
    weights: Weights
    shard: Shard

    def decoder(self) -> Decoder:
        config, weights, shard, hidden = self.config, self.weights, self.shard, self.config.hidden_size
        layers = [self._layer(index, place) for place, index in enumerate(shard.layers(config.layers))]
        embedding = positions = final_norm = head = None
        if shard.is_first:
            embedding = weights.table(EMBEDDING, WHOLE.split(config.vocab_size), hidden)
            if not config.rotary:
                positions = weights.unquantized("model.embed_positions.weight", config.max_positions, hidden)
        if shard.is_last:
            final_norm, head = self._norm("model.norm"), embedding
            if not config.tied_head or shard != WHOLE:
                head = weights.table(
                    EMBEDDING if config.tied_head else HEAD, shard.split(config.vocab_size), hidden
                )
        return Decoder(config, shard, embedding, positions, layers, final_norm, head)

    def _layer(self, index: int, place: int) -> Layer:
        config, shard, layer = self.config, self.shard, f"model.layers.{index}"
        queries, keys = (
            shard.split_heads(config.kv_heads, heads * config.head_dim)
            for heads in (config.heads, config.kv_heads)
        )
        projections = {
            f"{layer}.self_attn.{name}_proj": rows
            for name, rows in zip("qkv", (queries, keys, keys), strict=True)
        }
        window = config.windows[index] if config.windows else 0
        scale = config.attention_scales[index] if config.attention_scales else 1 / math.sqrt(config.head_dim)
        attention = Attention(0, place, len(queries.own) // config.head_dim, scale, window, config.score_cap)
        if config.head_norms:
            query_weight, key_weight = (
                self._gain(f"{layer}.self_attn.{name}_norm", config.head_dim) for name in "qk"
            )
            attention = attention._replace(
                query_weight=query_weight, key_weight=key_weight, epsilon=config.norm_epsilon
            )
        middle_norm = self._norm(f"{layer}.post_attention_layernorm")
        return Layer(
            attention_norm=self._norm(f"{layer}.input_layernorm"),
            qkv=self.weights.linear(
                projections, config.hidden_size, config.attention_bias or config.qkv_bias
            ),
            rotary=(config.window_rotary if window else None) or config.rotary,
            attention=attention,
            attention_out=self.weights.linear(
                {f"{layer}.self_attn.o_proj": shard.split(config.hidden_size)},
                queries.total,
                config.attention_bias,
            ),
            after_attention=middle_norm if config.post_norms else None,
            mlp_norm=self._norm(f"{layer}.pre_feedforward_layernorm") if config.post_norms else middle_norm,
            mlp=self._feed_forward(f"{layer}.mlp", index),
            after_mlp=self._norm(f"{layer}.post_feedforward_layernorm") if config.post_norms else None,
        )

    def _feed_forward(self, module: str, index: int) -> Mlp | Experts:
        mixture = self.config.mixture
        if not mixture or index not in mixture.layers:
            return self._mlp(module, self.config.intermediate_size, index)
        router = self.weights.unquantized(f"{module}.gate.weight", mixture.experts, self.config.hidden_size)
        return Experts(
            mixture,
            router,
            [
                self._mlp(f"{module}.experts.{expert}", mixture.size, index)
                for expert in range(mixture.experts)
            ],
        )

    def _mlp(self, module: str, size: int, index: int) -> Mlp:
        config, inner = self.config, self.shard.split(size)
        parts = {f"{module}.{name}_proj": inner for name in (("gate", "up") if config.gated_mlp else ("up",))}
        up = self.weights.linear(parts, config.hidden_size, config.mlp_bias, config.gated_mlp)
        # Early down projections write the few huge activations that all later layers lean on.
        down = self.weights.linear(
            {f"{module}.down_proj": self.shard.split(config.hidden_size)},
            size,
            config.mlp_bias,
            delicate=index < config.layers // 8,
        )
        return Mlp(replace(up, activation=config.activation), down, inner)

    def _norm(self, module: str) -> Norm:
        size = self.config.hidden_size
        bias = self.weights.vector(f"{module}.bias", size) if self.config.layer_norms else None
        return Norm(self._gain(module, size), bias, self.config.norm_epsilon)

    def _gain(self, module: str, size: int) -> Floats:
        gain = self.weights.vector(f"{module}.weight", size)
        return gain + np.float32(self.config.gain_offset) if self.config.gain_offset else gain
