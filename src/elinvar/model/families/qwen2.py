"""Qwen2 and 2.5: Llama with biases on queries, keys and values."""

from dataclasses import replace

from elinvar.model.decoder import Decoder
from elinvar.model.families.family import Family
from elinvar.model.families.llama import LlamaConfig, read_windows
from elinvar.model.fingerprint import describe_v1
from elinvar.model.gguf import Gguf
from elinvar.model.layers import Sublayer
from elinvar.model.settings import Settings


def build(settings: Settings) -> Decoder:
    config, windows = read_config(settings)
    attention = replace(config.attention(), qkv_bias=True, output_bias=False)
    layers = [
        (
            Sublayer(config.norm("input_layernorm"), replace(attention, window=window)),
            Sublayer(config.norm("post_attention_layernorm"), config.mlp()),
        )
        for window in windows
    ]
    return config.decoder(layers)


def read_config(settings: Settings) -> tuple[LlamaConfig, list[int]]:
    """The config of any Qwen, and each layer's window."""
    settings.refuse("dual_chunk_attention_config", "remove it to serve the trained context")
    settings = settings.over(max_position_embeddings=32768, sliding_window=4096)
    config = LlamaConfig.read(settings)
    if not settings.flag("use_sliding_window", False):
        return config, [0] * config.layers
    full_layers = 0 if settings.get("max_window_layers") == 0 else settings.size("max_window_layers", 28)
    return config, read_windows(settings, lambda layer: layer >= full_layers)


FAMILIES = {"qwen2": Family(build, describe_v1, Gguf(architecture="qwen2"))}
