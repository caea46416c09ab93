"""Qwen2 and 2.5 add biases to Llama's attention, and Qwen3 norms to its heads."""

from dataclasses import replace

from elinvar.model.config import DecoderConfig, Mixture
from elinvar.model.families import llama
from elinvar.model.settings import Settings


def read_qwen2(settings: Settings) -> DecoderConfig:
    return replace(_read(settings), attention_bias=False, qkv_bias=True)


def read_qwen3(settings: Settings) -> DecoderConfig:
    return replace(_read(settings.over(head_dim=128)), head_norms=True)


def read_moe(settings: Settings) -> DecoderConfig:
    config = _read(settings.over(num_key_value_heads=4).replacing(max_window_layers=0))
    step, dense = settings.size("decoder_sparse_step", 1), settings.items("mlp_only_layers")
    mixture = Mixture(
        experts=settings.size("num_experts", settings.get("num_local_experts", 128)),
        chosen=settings.size("num_experts_per_tok", 8),
        size=settings.size("moe_intermediate_size", 768),
        normalized=settings.flag("norm_topk_prob", False),
        layers=tuple(layer for layer in range(step - 1, config.layers, step) if layer not in dense),
    )
    return replace(config, head_norms=True, mixture=mixture)


def _read(settings: Settings) -> DecoderConfig:
    settings.refuse("dual_chunk_attention_config", "remove it to serve the trained context")
    settings = settings.over(max_position_embeddings=32768, sliding_window=4096)
    config = llama.read_config(settings)
    if not settings.flag("use_sliding_window", False):
        return config
    first = 0 if settings.get("max_window_layers") == 0 else settings.size("max_window_layers", 28)
    return replace(config, windows=llama.read_windows(settings, lambda layer: layer >= first))
