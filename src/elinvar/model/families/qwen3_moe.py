"""Qwen3 with experts, in all layers or in some."""

from dataclasses import replace

from elinvar.model.decoder import Decoder
from elinvar.model.families import qwen2
from elinvar.model.families.family import Family
from elinvar.model.fingerprint import describe_mixture_v1, describe_v1
from elinvar.model.gguf import Gguf
from elinvar.model.layers import Moe, Sublayer
from elinvar.model.names import stacked_experts
from elinvar.model.settings import Settings


def build(settings: Settings) -> Decoder:
    config, windows = qwen2.read_config(settings.over(num_key_value_heads=4).replacing(max_window_layers=0))
    attention = replace(config.attention(), qk_norms=config.qk_norms())
    moe = Moe(
        expert=replace(config.mlp(), intermediate_size=settings.size("moe_intermediate_size", 768)),
        experts=settings.size("num_experts", settings.get("num_local_experts", 128)),
        top_k=settings.size("num_experts_per_tok", 8),
        normalized=settings.flag("norm_topk_prob", False),
    )
    step = settings.size("decoder_sparse_step", 1)
    dense = settings.items("mlp_only_layers")
    sparse = [index for index in range(step - 1, config.layers, step) if index not in dense]
    layers = [
        (
            Sublayer(config.norm("input_layernorm"), replace(attention, window=window)),
            Sublayer(config.norm("post_attention_layernorm"), moe if index in sparse else config.mlp()),
        )
        for index, window in enumerate(windows)
    ]
    return replace(
        config.decoder(layers),
        aliases=lambda name: stacked_experts(name, moe.experts, moe.expert.intermediate_size),
        v1_settings={
            "intermediate_size": config.intermediate_size,
            "mixture": describe_mixture_v1(moe, sparse),
        },
    )


FAMILIES = {"qwen3_moe": Family(build, describe_v1, Gguf(architecture="qwen3moe"))}
