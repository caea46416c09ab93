"""Muse Glimmer's text model: gated attention with normalized heads, and a norm around each sublayer.

Three layers of four have a window, and the fourth has no rotary embedding.
"""

import math
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from elinvar.errors import SetupError
from elinvar.model.decoder import Decoder
from elinvar.model.families import gemma2
from elinvar.model.families.family import Family, multimodal
from elinvar.model.families.llama import ACTIVATIONS, LlamaConfig, read_windows
from elinvar.model.gguf import Gguf, Metadata, common_config, less_one, unpermute_qk
from elinvar.model.layers import Embedding, LmHead, RmsNorm, SelfAttention, Sublayer
from elinvar.model.layers.attention import OutputGate
from elinvar.model.layers.rotary import rotary_section
from elinvar.model.layers.sublayer import Mixer
from elinvar.model.settings import Settings

_DEFAULTS = {
    "vocab_size": 202048,
    "hidden_size": 6656,
    "intermediate_size": 19968,
    "num_hidden_layers": 52,
    "num_attention_heads": 32,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "sliding_window": 2048,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "final_logit_softcapping": 20,
}
_PERIOD = 4


def build(settings: Settings) -> Decoder:
    settings = settings.over(**_DEFAULTS)
    config = LlamaConfig.read(settings.replacing(hidden_act=None))
    attention = _read_attention(settings, config)
    mlp = replace(config.mlp(), activation=settings.choice("hidden_activation", ACTIVATIONS, "silu"))
    post_epsilon = settings.number("post_norm_eps", 1e-8)

    def sublayer(before: str, mixer: Mixer, after: str) -> Sublayer:
        norm = RmsNorm(before, config.hidden_size, config.norm_epsilon, offset=1.0)
        return Sublayer(norm, mixer, post_norm=replace(norm, name=after, epsilon=post_epsilon))

    windows = read_windows(settings, lambda index: _is_local(index, config.layers))
    attentions = [
        replace(attention, window=window, rotary=config.rotary if rotates else None)
        for window, rotates in zip(windows, _read_rotating(settings, config.layers), strict=True)
    ]
    feed_forward = sublayer("pre_feedforward_layernorm", mlp, "post_feedforward_layernorm")
    layers = [
        (sublayer("input_layernorm", each, "post_attention_layernorm"), feed_forward) for each in attentions
    ]
    embedding_norm = RmsNorm(None, config.hidden_size, config.norm_epsilon)
    return replace(
        config.decoder(layers),
        embedding=Embedding(config.vocab_size, config.hidden_size, norm=embedding_norm),
        lm_head=LmHead(
            config.tied_head,
            soft_cap=settings.number_or_zero("final_logit_softcapping"),
            scale=settings.number("output_multiplier", 0.19611613513818404),
        ),
    )


def _is_local(index: int, layers: int) -> bool:
    """The usual pattern, which ends with a layer of full attention."""
    return (layers - 1 - index) % _PERIOD != 0


def _read_attention(settings: Settings, config: LlamaConfig) -> SelfAttention:
    attention = replace(config.attention(), gate=OutputGate("gate_proj"))
    if settings.flag("qk_norm_weights", False):  # GGUF has `qk_scale_factor` in such weights.
        return replace(attention, qk_norms=config.qk_norms())
    norm = RmsNorm(None, config.head_dim, config.norm_epsilon)
    scale = settings.number("qk_scale_factor", 3.87) / math.sqrt(config.head_dim)
    return replace(attention, qk_norms=(norm, norm), scale=scale)


def _read_rotating(settings: Settings, layers: int) -> list[bool]:
    """Whether each layer has a rotary embedding."""
    if settings.get("layer_rope_theta") is None:
        return [_is_local(index, layers) for index in range(layers)]
    thetas = settings.items("layer_rope_theta")
    theta = rotary_section(settings).get("rope_theta", settings.get("rope_theta", 10000))
    # Transformers documents that another value overrides rope_theta, and then ignores it.
    if len(thetas) != layers or any(each not in (0, theta) for each in thetas):
        raise SetupError(f"layer_rope_theta in config.json must be 0 or {theta} for each of {layers} layers")
    return [each != 0 for each in thetas]


def _gguf_config(meta: Metadata) -> dict[str, Any]:
    """As in llama.cpp, the layers with a window are those that rotate."""
    config = common_config(meta)
    layer_types = meta.layer_types(_PERIOD)
    theta = meta.get("rope.freq_base_swa", meta.get("rope.freq_base", 10000))
    text = config | {
        "sliding_window": meta.size("attention.sliding_window"),
        "layer_types": layer_types,
        "rope_theta": theta,
        "layer_rope_theta": [theta if kind == "sliding_attention" else 0 for kind in layer_types],
        "qk_norm_weights": True,
        "output_multiplier": meta.number("logit_scale"),
        "final_logit_softcapping": meta.get("final_logit_softcapping"),
    }
    return {"text_config": text}


def _restore(settings: Settings, name: str, tensor: NDArray[Any]) -> NDArray[Any]:
    return less_one(tensor) if name.endswith("layernorm.weight") else unpermute_qk(settings, name, tensor)


GGUF = Gguf(
    architecture="muse-glimmer",
    config=_gguf_config,
    names=gemma2.GGUF_NAMES | {"self_attn.gate_proj": "attn_gate"},
    restore=_restore,
)
FAMILIES = {"muse_glimmer": Family(multimodal(build), gguf=GGUF)}
