"""Mixtral: Mistral with experts in every layer."""

from collections.abc import Iterator
from dataclasses import replace

from elinvar.model.decoder import Decoder
from elinvar.model.families.family import Family
from elinvar.model.families.llama import LlamaConfig, read_windows
from elinvar.model.fingerprint import describe_v1
from elinvar.model.layers import Moe, Sublayer
from elinvar.model.names import Source, renamed, stacked_experts
from elinvar.model.settings import Settings

_NAMES = {".mlp.": ".block_sparse_moe.", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}


def build(settings: Settings) -> Decoder:
    settings = settings.over(
        num_key_value_heads=8, max_position_embeddings=131072, rope_theta=1e6, rms_norm_eps=1e-5
    )
    config = LlamaConfig.read(settings)
    moe = Moe(
        expert=config.mlp(),
        experts=settings.size("num_local_experts", settings.get("num_experts", 8)),
        top_k=settings.size("num_experts_per_tok", 2),
        normalized=True,
    )
    layers = [
        (
            Sublayer(config.norm("input_layernorm"), config.attention(window)),
            Sublayer(config.norm("post_attention_layernorm"), moe),
        )
        for window in read_windows(settings)
    ]

    def aliases(name: str) -> Iterator[Source]:
        yield from stacked_experts(name, moe.experts, config.intermediate_size)
        yield Source(renamed(name, _NAMES))

    return replace(config.decoder(layers), aliases=aliases)


FAMILIES = {"mixtral": Family(build, describe_v1)}
