"""LFM3: LFM2's convolutions, full and sliding attention with a gate for each head, and post-norms."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from elinvar.errors import SetupError
from elinvar.model.decoder import Decoder
from elinvar.model.families import lfm2
from elinvar.model.families.family import Family, multimodal
from elinvar.model.gguf import Gguf, Metadata
from elinvar.model.layers import Sublayer
from elinvar.model.layers.attention import OutputGate
from elinvar.model.layers.rotary import read_rotary, rotary_section
from elinvar.model.layers.sublayer import Mixer
from elinvar.model.names import Source
from elinvar.model.settings import Settings

_DEFAULTS = {
    "vocab_size": 128000,
    "hidden_size": 2048,
    "intermediate_size": 7680,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "max_position_embeddings": 128000,
    "sliding_window": 256,
    "rope_theta": 1e6,
}
_DEFAULT_ROTARIES = {
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.5},
    "sliding_attention": {"rope_theta": 1e4},
}


def build(settings: Settings) -> Decoder:
    settings = settings.over(**_DEFAULTS, norm_eps=settings.get("rms_norm_eps"))
    config = lfm2.read_config(_with_rotary(settings, "full_attention"))
    gate = OutputGate("g_proj", per_head=True) if settings.flag("use_attention_gate", True) else None
    full = replace(config.attention(), qk_norms=config.qk_norms(), gate=gate)
    kinds: dict[str, Mixer] = {"conv": lfm2.read_conv(settings, config, taps=7), "full_attention": full}
    layer_types = settings.items("layer_types") or [_default_type(index) for index in range(config.layers)]
    if "sliding_attention" in layer_types:
        rotary, _ = read_rotary(_with_rotary(settings, "sliding_attention"), config.head_dim)
        kinds["sliding_attention"] = replace(full, window=settings.size("sliding_window"), rotary=rotary)
    has_post_norms = settings.flag("use_sandwich_norm", True)

    def sublayer(norm: str, mixer: Mixer) -> Sublayer:
        return Sublayer(config.norm(norm), mixer, config.norm(f"post_{norm}") if has_post_norms else None)

    layers = [
        (sublayer("operator_norm", operator), sublayer("ffn_norm", lfm2.mlp(config)))
        for operator in lfm2.read_operators(settings.replacing(layer_types=layer_types), kinds)
    ]
    return replace(lfm2.decoder(config, layers), aliases=_aliases)


def _default_type(layer: int) -> str:
    if layer % 4 == 2:
        return "full_attention"
    return "sliding_attention" if layer and layer % 4 == 0 else "conv"


def _with_rotary(settings: Settings, layer_type: str) -> Settings:
    """The settings as one type of layer sees them."""
    rotaries = rotary_section(settings)
    if not rotaries.values:
        rotaries = rotaries.over(**_DEFAULT_ROTARIES)
    if rotaries.get(layer_type) is None:
        raise SetupError(f"rope_parameters in config.json has no entry for {layer_type}")
    rotary = rotaries.section(layer_type)
    # The released configs say "default" for a partial rotary that is proportional, as llama.cpp runs it.
    if rotary.get("rope_type", "default") == "default" and rotary.get("partial_rotary_factor", 1) != 1:
        rotary = rotary.replacing(rope_type="proportional")
    return settings.replacing(rope_parameters=rotary.values, rope_scaling=None)


def _aliases(name: str) -> Iterator[Source]:
    if ".g_proj." in name:
        yield Source(name.replace(".g_proj.", ".gate_proj."))


_GGUF_NAMES = lfm2.GGUF_NAMES | {
    "model.embedding_norm": "output_norm",
    "post_operator_norm": "post_attention_norm",
    "post_ffn_norm": "post_ffw_norm",
    "self_attn.g_proj": "attn_gate",
}


def _gguf_config(meta: Metadata) -> dict[str, Any]:
    meta.refuse("rope.scaling.factor", "use the model's safetensors")
    config = lfm2.gguf_config(meta)
    slides = meta.per_layer("attention.sliding_window_pattern")
    return config | {
        "layer_types": [
            "sliding_attention" if has_window else kind
            for kind, has_window in zip(config["layer_types"], slides, strict=True)
        ],
        "rope_scaling": None,
        "rope_parameters": {
            # The file stills the pairs that do not rotate by dividing their frequencies by 1e30.
            "full_attention": config["rope_scaling"] or {},
            "sliding_attention": {"rope_theta": meta.number("rope.freq_base_swa")},
        },
        "use_attention_gate": any(name.endswith(".attn_gate.weight") for name in meta.shapes),
        "use_sandwich_norm": "blk.0.post_ffw_norm.weight" in meta.shapes,
    }


FAMILIES = {
    "lfm3": Family(build, gguf=Gguf(architecture="lfm3", config=_gguf_config, names=_GGUF_NAMES)),
    "lfm3_vl": Family(multimodal(build, tied=True)),
}
