"""Ministral 3 and Devstral 2: Mistral with queries that grow with the logarithm of their position.

Also the text model of `mistral3`, which is one of these or Mistral itself.
"""

from dataclasses import replace
from typing import Any

from elinvar.model.decoder import Decoder
from elinvar.model.families import mistral
from elinvar.model.families.family import Family, multimodal
from elinvar.model.families.llama import LlamaConfig, read_windows
from elinvar.model.gguf import Gguf, Metadata, common_config, unpermute_qk
from elinvar.model.layers import Sublayer
from elinvar.model.layers.attention import PositionScale
from elinvar.model.layers.rotary import rotary_section
from elinvar.model.settings import Settings

_DEFAULTS = {
    "vocab_size": 131072,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 34,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-5,
}
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16,
    "original_max_position_embeddings": 16384,
    "mscale": 1,
    "mscale_all_dim": 1,
    "llama_4_scaling_beta": 0.1,
}


def build(settings: Settings) -> Decoder:
    settings = settings.over(**_DEFAULTS)
    if settings.get("sliding_window"):
        settings.refuse("layer_types", "Ministral 3 has its sliding_window in every layer")
    if not rotary_section(settings).values:
        settings = settings.replacing(rope_parameters=_YARN)
    config = LlamaConfig.read(settings)
    attention = replace(config.attention(), position_scale=_read_position_scale(rotary_section(settings)))
    layers = [
        (
            Sublayer(config.norm("input_layernorm"), replace(attention, window=window)),
            Sublayer(config.norm("post_attention_layernorm"), config.mlp()),
        )
        for window in read_windows(settings)
    ]
    return config.decoder(layers)


def _read_position_scale(rotary: Settings) -> PositionScale | None:
    if not (beta := rotary.number_or_zero("llama_4_scaling_beta")):
        return None
    return PositionScale(beta, rotary.size("original_max_position_embeddings"))


def _build_text_model(settings: Settings) -> Decoder:
    return settings.choice("model_type", {"mistral": mistral.build, "ministral3": build}, "mistral")(settings)


def _gguf_config(meta: Metadata) -> dict[str, Any]:
    config = common_config(meta)
    scaling = config["rope_scaling"] or {"rope_type": "default"}
    if beta := meta.number_or_zero("attention.temperature_scale"):
        period = meta.size("rope.scaling.original_context_length")
        scaling |= {"llama_4_scaling_beta": beta, "original_max_position_embeddings": period}
    return config | {"rope_scaling": scaling}


GGUF = Gguf(architecture="mistral3", config=_gguf_config, restore=unpermute_qk)
FAMILIES = {"ministral3": Family(build, gguf=GGUF), "mistral3": Family(multimodal(_build_text_model))}
