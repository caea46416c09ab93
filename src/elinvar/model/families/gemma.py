"""Gemma 1, 2 and 3. Each adds to the one before it."""

import math
from dataclasses import replace

from elinvar.model.config import DecoderConfig
from elinvar.model.families import llama
from elinvar.model.rotary import read_rotary
from elinvar.model.settings import Settings


def read_gemma1(settings: Settings) -> DecoderConfig:
    settings.refuse("use_bidirectional_attention", "this is an embedding model, not one that generates")
    # The first releases say "gelu", and mean its tanh form.
    activation = settings.get("hidden_activation", settings.get("hidden_act", "gelu"))
    settings = settings.replacing(hidden_act="gelu_pytorch_tanh" if activation == "gelu" else activation)
    config = llama.read_config(
        settings.over(head_dim=256, tie_word_embeddings=True, max_position_embeddings=8192, vocab_size=256000)
    )
    return replace(config, gain_offset=1.0, embedding_scale=math.sqrt(config.hidden_size))


def read_gemma2(settings: Settings, window_period: int = 2) -> DecoderConfig:
    settings = settings.over(
        hidden_size=2304,
        intermediate_size=9216,
        num_hidden_layers=26,
        num_attention_heads=8,
        num_key_value_heads=4,
        sliding_window=4096,
        attn_logit_softcapping=50,
        final_logit_softcapping=30,
    )
    config = read_gemma1(settings)
    score_cap, logit_cap = (
        settings.number(name) if settings.get(name) else 0.0
        for name in ("attn_logit_softcapping", "final_logit_softcapping")
    )
    return replace(
        config,
        post_norms=True,
        windows=llama.read_windows(settings, lambda layer: (layer + 1) % window_period != 0),
        attention_scales=(1 / math.sqrt(settings.number("query_pre_attn_scalar", 256)),) * config.layers,
        score_cap=score_cap,
        logit_cap=logit_cap,
    )


def read_gemma3(settings: Settings) -> DecoderConfig:
    by_kind = settings.section("rope_parameters")
    settings = settings.over(vocab_size=262208, max_position_embeddings=131072, final_logit_softcapping=None)
    wide = settings.over(rope_theta=1e6).replacing(
        rope_parameters=by_kind.get("full_attention"), attn_logit_softcapping=None
    )
    narrow = settings.replacing(
        rope_parameters=by_kind.get("sliding_attention"),
        rope_scaling=None,
        rope_theta=settings.get("rope_local_base_freq"),
    )
    config = read_gemma2(wide, settings.size("sliding_window_pattern", 6))
    return replace(config, head_norms=True, window_rotary=read_rotary(narrow, config.head_dim)[0])


def read_multimodal(settings: Settings) -> DecoderConfig:
    """The vision tower is left on disk."""
    return read_gemma3(
        settings.section("text_config").replacing(
            tie_word_embeddings=settings.flag("tie_word_embeddings", True)
        )
    )
