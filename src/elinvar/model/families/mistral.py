"""Mistral and Ministral: Llama with a sliding window."""

from elinvar.model.decoder import Decoder
from elinvar.model.families.family import Family
from elinvar.model.families.llama import LlamaConfig, read_windows
from elinvar.model.fingerprint import describe_v1
from elinvar.model.layers import Sublayer
from elinvar.model.settings import Settings


def build(settings: Settings) -> Decoder:
    settings = settings.over(sliding_window=4096, num_key_value_heads=8, max_position_embeddings=131072)
    config = LlamaConfig.read(settings)
    layers = [
        (
            Sublayer(config.norm("input_layernorm"), config.attention(window)),
            Sublayer(config.norm("post_attention_layernorm"), config.mlp()),
        )
        for window in read_windows(settings)
    ]
    return config.decoder(layers)


FAMILIES = {"ministral": Family(build, describe_v1), "mistral": Family(build, describe_v1)}
