"""Qwen3: Llama with a norm on each head of the queries and the keys."""

from dataclasses import replace

from elinvar.model.decoder import Decoder
from elinvar.model.families import qwen2
from elinvar.model.families.family import Family
from elinvar.model.fingerprint import describe_v1
from elinvar.model.gguf import Gguf
from elinvar.model.layers import Sublayer
from elinvar.model.settings import Settings


def build(settings: Settings) -> Decoder:
    config, windows = qwen2.read_config(settings.over(head_dim=128))
    attention = replace(config.attention(), qk_norms=config.qk_norms())
    layers = [
        (
            Sublayer(config.norm("input_layernorm"), replace(attention, window=window)),
            Sublayer(config.norm("post_attention_layernorm"), config.mlp()),
        )
        for window in windows
    ]
    return config.decoder(layers)


FAMILIES = {"qwen3": Family(build, describe_v1, Gguf(architecture="qwen3"))}
