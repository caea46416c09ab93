"""SmolLM3: Llama without rotary embedding in every fourth layer."""

from dataclasses import replace
from typing import Any

from elinvar.errors import SetupError
from elinvar.model.decoder import Decoder
from elinvar.model.families.family import Family
from elinvar.model.families.llama import LlamaConfig, read_windows
from elinvar.model.gguf import Gguf, Metadata, common_config, unpermute_qk
from elinvar.model.layers import Sublayer
from elinvar.model.settings import Settings

_DEFAULTS = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 11008,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "rope_theta": 2e6,
    "tie_word_embeddings": True,
}


def build(settings: Settings) -> Decoder:
    settings = settings.over(**_DEFAULTS)
    config = LlamaConfig.read(settings)
    rotates = _read_rotating_layers(settings, config.layers)
    has_windows = settings.flag("use_sliding_window", False)
    windows = read_windows(settings, lambda index: has_windows and not rotates[index])
    layers = [
        (
            Sublayer(
                config.norm("input_layernorm"),
                replace(config.attention(window), rotary=config.rotary if is_rotated else None),
            ),
            Sublayer(config.norm("post_attention_layernorm"), config.mlp()),
        )
        for window, is_rotated in zip(windows, rotates, strict=True)
    ]
    return config.decoder(layers)


def _read_rotating_layers(settings: Settings, layers: int) -> list[bool]:
    if settings.get("no_rope_layers") is None:
        interval = settings.size("no_rope_layer_interval", 4)
        return [(index + 1) % interval != 0 for index in range(layers)]
    # Despite its name, this has a 1 for each layer that does rotate.
    marks = settings.items("no_rope_layers")[:layers]
    if len(marks) < layers or any(mark not in (0, 1) for mark in marks):
        raise SetupError(f"no_rope_layers in config.json must have a 0 or a 1 for each of {layers} layers")
    return [bool(mark) for mark in marks]


def _gguf_config(meta: Metadata) -> dict[str, Any]:
    return common_config(meta) | {"no_rope_layers": meta.get("attention.rope_pattern")}


FAMILIES = {
    "smollm3": Family(build, gguf=Gguf(architecture="smollm3", config=_gguf_config, restore=unpermute_qk))
}
