"""Gemma 3: Gemma 2's layer with norms on its heads. Five layers of six slide, with their own rotary."""

from dataclasses import replace
from typing import Any

from elinvar.model.decoder import Decoder
from elinvar.model.families import gemma, gemma2
from elinvar.model.families.family import Family
from elinvar.model.families.llama import read_windows
from elinvar.model.fingerprint import describe_v1
from elinvar.model.gguf import Gguf, Metadata
from elinvar.model.layers.rotary import Rotary, read_rotary
from elinvar.model.settings import Settings

_LAYERS_OF_27B = 62


def build(settings: Settings) -> Decoder:
    settings = settings.over(**gemma2.DEFAULTS, vocab_size=262208, max_position_embeddings=131072)
    full_rope = settings.section("rope_parameters").get("full_attention")
    config = gemma.read_config(settings.over(rope_theta=1e6).replacing(rope_parameters=full_rope))
    full = replace(
        config.attention(),
        scale=gemma2.read_attention_scale(settings),
        qk_norms=config.qk_norms(gemma.NORM_OFFSET),
    )
    sliding_rotary = _read_sliding_rotary(settings, config.head_dim)
    period = settings.size("sliding_window_pattern", 6)
    windows = read_windows(settings, lambda index: (index + 1) % period != 0)
    layers = [
        gemma2.layer(config, replace(full, window=window, rotary=sliding_rotary) if window else full)
        for window in windows
    ]
    return replace(
        gemma.decoder(config, layers, settings.number_or_zero("final_logit_softcapping")),
        v1_settings={"rotary": config.rotary.describe(), "window_rotary": sliding_rotary.describe()},
    )


def build_multimodal(settings: Settings) -> Decoder:
    """The text model. The vision tower is left on disk."""
    tied = settings.flag("tie_word_embeddings", True)
    return build(settings.section("text_config").replacing(tie_word_embeddings=tied))


def _read_sliding_rotary(settings: Settings, head_dim: int) -> Rotary:
    sliding = settings.replacing(
        rope_parameters=settings.section("rope_parameters").get("sliding_attention"),
        rope_scaling=None,
        rope_theta=settings.get("rope_local_base_freq"),
    )
    rotary, _ = read_rotary(sliding, head_dim)
    return rotary


def _gguf_config(meta: Metadata) -> dict[str, Any]:
    return gemma2.gguf_config(meta, _LAYERS_OF_27B, period=6) | {
        "rope_theta": meta.get("rope.freq_base", 1e6),
        "rope_local_base_freq": meta.get("rope.freq_base_swa"),
    }


GGUF = Gguf(architecture="gemma3", config=_gguf_config, names=gemma2.GGUF_NAMES, restore=gemma.restore_norms)
FAMILIES = {"gemma3": Family(build_multimodal, describe_v1), "gemma3_text": Family(build, describe_v1, GGUF)}
