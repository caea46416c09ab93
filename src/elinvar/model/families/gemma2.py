"""Gemma 2: Gemma with a window in every other layer, a norm after each sublayer, and soft caps."""

import math
from dataclasses import replace

from elinvar.model.decoder import Decoder
from elinvar.model.families import gemma
from elinvar.model.families.family import Family
from elinvar.model.families.llama import LlamaConfig, read_windows
from elinvar.model.fingerprint import describe_v1
from elinvar.model.layers import Layer, SelfAttention, Sublayer
from elinvar.model.settings import Settings

DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "sliding_window": 4096,
}


def build(settings: Settings) -> Decoder:
    settings = settings.over(**DEFAULTS, attn_logit_softcapping=50, final_logit_softcapping=30)
    config = gemma.read_config(settings)
    attention = replace(
        config.attention(),
        scale=read_attention_scale(settings),
        soft_cap=settings.number_or_zero("attn_logit_softcapping"),
    )
    windows = read_windows(settings, lambda index: index % 2 == 0)
    layers = [layer(config, replace(attention, window=window)) for window in windows]
    return gemma.decoder(config, layers, settings.number_or_zero("final_logit_softcapping"))


def layer(config: LlamaConfig, attention: SelfAttention) -> Layer:
    return (
        Sublayer(
            gemma.norm(config, "input_layernorm"),
            attention,
            post_norm=gemma.norm(config, "post_attention_layernorm"),
        ),
        Sublayer(
            gemma.norm(config, "pre_feedforward_layernorm"),
            config.mlp(),
            post_norm=gemma.norm(config, "post_feedforward_layernorm"),
        ),
    )


def read_attention_scale(settings: Settings) -> float:
    return 1 / math.sqrt(settings.number("query_pre_attn_scalar", 256))


FAMILIES = {"gemma2": Family(build, describe_v1)}
