"""gpt-oss: attention with sinks, a window in every other layer, and experts with a clamped SwiGLU."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from elinvar.backend.ops.linear import Clamp
from elinvar.model.decoder import Decoder
from elinvar.model.families.family import Family
from elinvar.model.families.llama import LlamaConfig, read_windows
from elinvar.model.gguf import Gguf, Metadata, common_config
from elinvar.model.layers import Moe, Sublayer
from elinvar.model.layers.rotary import rotary_section
from elinvar.model.layers.router import Router
from elinvar.model.names import Source, stacked_experts
from elinvar.model.settings import Settings

_DEFAULTS = {
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "sliding_window": 128,
    "max_position_embeddings": 131072,
    "rope_theta": 150000,
    "rms_norm_eps": 1e-5,
    "attention_bias": True,
}
_YARN = {"rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 4096, "truncate": False}


def build(settings: Settings) -> Decoder:
    settings = settings.over(**_DEFAULTS)
    settings.require(hidden_act=("silu", "swish"))
    if not rotary_section(settings).values:
        settings = settings.replacing(rope_parameters=_YARN)
    config = LlamaConfig.read(settings)
    clamp = Clamp(settings.number("swiglu_limit", 7), settings.number("swiglu_alpha", 1.702))
    moe = Moe(
        expert=replace(config.mlp(), bias=True, clamp=clamp),
        experts=settings.size("num_local_experts", settings.get("num_experts", 128)),
        top_k=settings.size("num_experts_per_tok", 4),
        normalized=True,
        router=Router(name="router", bias=True),
    )
    layers = [
        (
            Sublayer(config.norm("input_layernorm"), replace(config.attention(window), sinks=True)),
            Sublayer(config.norm("post_attention_layernorm"), moe),
        )
        for window in read_windows(settings, lambda index: index % 2 == 0)
    ]
    return replace(config.decoder(layers), aliases=partial(_aliases, moe))


def _aliases(moe: Moe, name: str) -> Iterator[Source]:
    size = moe.expert.intermediate_size
    for source in stacked_experts(name, moe.experts, size, transposed=True, interleaved=True):
        yield source
        if source.mxfp4:  # Some fine-tunes were saved with `_blocks_blocks` and `_blocks_scales`.
            yield replace(source, name=f"{source.name}_blocks")


def _gguf_config(meta: Metadata) -> dict[str, Any]:
    """GGUF has no SwiGLU limit, and its first files do not say that YaRN's ramp is not truncated."""
    meta.require(**{"rope.freq_base_swa": meta.get("rope.freq_base")})
    config = common_config(meta)
    scaling = config["rope_scaling"] or {"rope_type": "default"}
    return config | {
        "intermediate_size": meta.size("expert_feed_forward_length"),
        "sliding_window": meta.size("attention.sliding_window"),
        "layer_types": meta.layer_types(period=2),
        "rope_scaling": {"truncate": False} | scaling,
    }


GGUF = Gguf(
    architecture="gpt-oss",
    config=_gguf_config,
    names={
        "self_attn.sinks": "attn_sinks.weight",
        "post_attention_layernorm": "post_attention_norm",
        "mlp.router": "ffn_gate_inp",
    },
)
FAMILIES = {"gpt_oss": Family(build, gguf=GGUF, quant_methods=("mxfp4",))}
