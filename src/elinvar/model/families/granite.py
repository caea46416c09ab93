"""Granite: Llama with four multipliers. Its MoE models may have a shared MLP beside the experts."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from elinvar.model.decoder import Decoder
from elinvar.model.families.family import Family
from elinvar.model.families.llama import LlamaConfig
from elinvar.model.gguf import Gguf, Metadata, common_config, unpermute_qk
from elinvar.model.layers import Embedding, LmHead, Mlp, Moe, SelfAttention, Sublayer
from elinvar.model.layers.sublayer import Mixer
from elinvar.model.names import Source, fused, renamed, stacked_experts
from elinvar.model.settings import Settings

_MLP = re.compile(r"\.mlp\.(shared_expert\.)?(?=(gate|up|down)_proj)")
_ORIGINAL_NAMES = {
    ".mlp.experts.gate_up_proj": ".block_sparse_moe.input_linear.weight",
    ".mlp.experts.down_proj": ".block_sparse_moe.output_linear.weight",
}


def build(settings: Settings) -> Decoder:
    config = LlamaConfig.read(settings)
    return granite_decoder(settings, config, [attention(settings, config)] * config.layers, config.mlp())


def build_moe(settings: Settings) -> Decoder:
    config = LlamaConfig.read(settings)
    mixers = [attention(settings, config)] * config.layers
    return granite_decoder(settings, config, mixers, moe(settings, config))


def attention(settings: Settings, config: LlamaConfig) -> SelfAttention:
    return replace(config.attention(), scale=settings.number("attention_multiplier", 1.0))


def shared_mlp(settings: Settings, config: LlamaConfig) -> Mlp:
    return replace(config.mlp(), intermediate_size=settings.size("shared_intermediate_size"), bias=False)


def moe(settings: Settings, config: LlamaConfig) -> Moe:
    shared = None
    if settings.get("shared_intermediate_size"):
        shared = replace(shared_mlp(settings, config), name="shared_expert")
    return Moe(
        expert=replace(config.mlp(), bias=False),
        experts=settings.size("num_local_experts", 8),
        top_k=settings.size("num_experts_per_tok", 2),
        normalized=True,
        shared=shared,
    )


def granite_decoder(
    settings: Settings, config: LlamaConfig, mixers: Sequence[Mixer], mlp: Mlp | Moe
) -> Decoder:
    """Each layer is one of `mixers`, and then `mlp`."""
    scale = settings.number("residual_multiplier", 1.0)
    layers = [
        (
            Sublayer(config.norm("input_layernorm"), mixer, scale=scale),
            Sublayer(config.norm("post_attention_layernorm"), mlp, scale=scale),
        )
        for mixer in mixers
    ]
    return replace(
        config.decoder(layers),
        embedding=Embedding(
            config.vocab_size, config.hidden_size, settings.number("embedding_multiplier", 1.0)
        ),
        lm_head=LmHead(config.tied_head, scale=1 / settings.number("logits_scaling", 1.0)),
        aliases=lambda name: _aliases(name, mlp),
    )


def _aliases(name: str, mlp: Mlp | Moe) -> Iterator[Source]:
    """Gates and ups are joined as `input_linear`. Transformers 5 has names of its own for the experts."""
    dense = mlp.shared if isinstance(mlp, Moe) else mlp
    if dense and _MLP.search(name):
        shared = _MLP.sub(".shared_mlp.", name)
        size = dense.intermediate_size
        yield from fused(shared, "input_linear", gate_proj=size, up_proj=size)
        yield Source(shared.replace("down_proj", "output_linear"))
    elif name.endswith(".mlp.gate.weight"):
        yield Source(name.replace(".mlp.gate.", ".block_sparse_moe.router.layer."))
        yield Source(name.replace(".mlp.gate.", ".block_sparse_moe.router."))
    elif isinstance(mlp, Moe):
        for source in stacked_experts(name, mlp.experts, mlp.expert.intermediate_size):
            yield replace(source, name=renamed(source.name, _ORIGINAL_NAMES))
            yield replace(source, name=source.name.replace(".mlp.", ".block_sparse_moe."))


GGUF_NAMES = {f"mlp.shared_expert.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")}


def gguf_config(meta: Metadata) -> dict[str, Any]:
    """A multiplier of 0 stands for none."""
    config = common_config(meta)
    if not (shared_size := meta.get("expert_shared_feed_forward_length")) and not config["num_experts"]:
        shared_size = config["intermediate_size"]
    return config | {
        "num_key_value_heads": max(meta.per_layer("attention.head_count_kv", 0)) or None,
        "num_local_experts": config["num_experts"] or 0,
        "shared_intermediate_size": shared_size,
        "attention_multiplier": meta.get("attention.scale") or 1 / math.sqrt(meta.head_dim),
        "embedding_multiplier": meta.get("embedding_scale") or 1.0,
        "residual_multiplier": meta.get("residual_scale") or 1.0,
        "logits_scaling": meta.get("logit_scale") or 1.0,
    }


def _gguf_attending_config(meta: Metadata) -> dict[str, Any]:
    """A Granite 4 without Mamba-2 is stored under these architectures too."""
    meta.require(**{"rope.scaling.finetuned": True})  # For Granite, it says whether attention rotates.
    config = gguf_config(meta)
    if config["num_experts"]:
        return config | {"model_type": "granitemoe"}
    return config | {"model_type": "granite", "intermediate_size": config["shared_intermediate_size"]}


_GGUF = Gguf(architecture="granite", config=_gguf_attending_config, names=GGUF_NAMES, restore=unpermute_qk)
FAMILIES = {
    "granite": Family(build, gguf=_GGUF),
    "granitemoe": Family(build_moe, gguf=replace(_GGUF, architecture="granitemoe")),
}
