"""Phi-3 and Phi-4: Llama with a sliding window, fused matrices and longrope."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from elinvar.model.decoder import Decoder
from elinvar.model.families.family import Family
from elinvar.model.families.llama import LlamaConfig, read_windows
from elinvar.model.fingerprint import describe_v1
from elinvar.model.gguf import Gguf, Metadata, common_config, in_layer
from elinvar.model.layers import Sublayer
from elinvar.model.layers.rotary import rotary_section
from elinvar.model.names import Source, fused
from elinvar.model.settings import Settings

_OLD_NAMES_OF_LONGROPE = ("su", "yarn")


def build(settings: Settings) -> Decoder:
    scaling = rotary_section(settings)
    if scaling.get("rope_type", scaling.get("type")) in _OLD_NAMES_OF_LONGROPE:
        settings = settings.replacing(rope_scaling=scaling.replacing(rope_type="longrope").values)
    settings = settings.over(
        rms_norm_eps=1e-5, max_position_embeddings=4096, original_max_position_embeddings=4096
    )
    config = LlamaConfig.read(settings)
    layers = [
        (
            Sublayer(config.norm("input_layernorm"), config.attention(window)),
            Sublayer(config.norm("post_attention_layernorm"), config.mlp()),
        )
        for window in read_windows(settings)
    ]

    def aliases(name: str) -> Iterator[Source]:
        queries = config.heads * config.head_dim
        keys = config.kv_heads * config.head_dim
        intermediate = config.intermediate_size
        yield from fused(name, "qkv_proj", q_proj=queries, k_proj=keys, v_proj=keys)
        yield from fused(name, "gate_up_proj", gate_proj=intermediate, up_proj=intermediate)

    return replace(config.decoder(layers), aliases=aliases)


def _gguf_config(meta: Metadata) -> dict[str, Any]:
    return common_config(meta) | {
        "sliding_window": meta.get("attention.sliding_window") or None,
        "original_max_position_embeddings": meta.get("rope.scaling.original_context_length"),
    }


def _gguf_aliases(settings: Settings, name: str) -> Iterator[Source]:
    size = settings.size("intermediate_size")
    for source in fused(name, "gate_up_proj", gate_proj=size, up_proj=size):
        yield replace(source, name=in_layer(name, "ffn_up.weight"))


GGUF = Gguf(architecture="phi3", config=_gguf_config, aliases=_gguf_aliases)
FAMILIES = {"phi3": Family(build, describe_v1, GGUF)}
