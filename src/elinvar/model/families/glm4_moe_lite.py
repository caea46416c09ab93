"""GLM-4.7-Flash: latent attention, and experts with a sigmoid router beside a shared one."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from elinvar.errors import SetupError
from elinvar.model.decoder import Decoder
from elinvar.model.families.family import Family
from elinvar.model.families.llama import ACTIVATIONS
from elinvar.model.gguf import Gguf, Metadata, common_config, in_layer
from elinvar.model.layers import Embedding, LmHead, Mlp, Moe, RmsNorm, Sublayer
from elinvar.model.layers.latent_attention import HEAD_MATRIX, LatentAttention
from elinvar.model.layers.mtp import MtpHead
from elinvar.model.layers.rotary import read_rotary, read_score_factor, rotary_section
from elinvar.model.layers.router import Router
from elinvar.model.names import Source, stacked_experts
from elinvar.model.settings import Settings

_DEFAULTS = {
    "vocab_size": 154880,
    "hidden_size": 2048,
    "intermediate_size": 10240,
    "moe_intermediate_size": 1536,
    "num_hidden_layers": 47,
    "num_attention_heads": 20,
    "n_shared_experts": 1,
    "n_routed_experts": 64,
    "num_experts_per_tok": 4,
    "kv_lora_rank": 512,
    "q_lora_rank": 768,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "max_position_embeddings": 202752,
}
# Transformers gives the norms within attention this, whatever `rms_norm_eps` is.
_LATENT_EPSILON = 1e-6
_GGUF_SIGMOID = 2


def build(settings: Settings) -> Decoder:
    settings = settings.over(**_DEFAULTS)
    settings.require(scoring_func="sigmoid", topk_method="noaux_tc", moe_layer_freq=1)
    settings.refuse("per_layer_config", "every layer must have the same shape")
    hidden_size = settings.size("hidden_size")
    attention, max_positions = _read_attention(settings)
    mlp = Mlp(
        hidden_size=hidden_size,
        intermediate_size=settings.size("intermediate_size"),
        activation=settings.choice("hidden_act", ACTIVATIONS, "silu"),
    )
    moe = _read_moe(settings, mlp)

    def norm(name: str) -> RmsNorm:
        return RmsNorm(name, hidden_size, settings.number("rms_norm_eps", 1e-5))

    def aliases(name: str) -> Iterator[Source]:
        yield from attention.aliases(name)
        yield from stacked_experts(name, moe.experts, moe.expert.intermediate_size)

    layers = [
        (
            Sublayer(norm("input_layernorm"), attention),
            Sublayer(norm("post_attention_layernorm"), moe if is_sparse else mlp),
        )
        for is_sparse in _read_sparse_layers(settings)
    ]
    return Decoder(
        embedding=Embedding(settings.size("vocab_size"), hidden_size),
        layers=layers,
        norm=norm("model.norm"),
        lm_head=LmHead(settings.flag("tie_word_embeddings", False)),
        max_positions=max_positions,
        mtp=MtpHead(len(layers), layers[-1], norm("model.norm")),
        aliases=aliases,
    )


def _read_attention(settings: Settings) -> tuple[LatentAttention, int]:
    """Also returns the longest context."""
    settings.require(partial_rotary_factor=1)
    rotary_section(settings).require(partial_rotary_factor=1)
    rotary_dim = settings.size("qk_rope_head_dim")
    key_dim = settings.size("qk_nope_head_dim")
    rotary, max_positions = read_rotary(settings, rotary_dim)
    attention = LatentAttention(
        hidden_size=settings.size("hidden_size"),
        heads=settings.size("num_attention_heads"),
        query_rank=settings.size("q_lora_rank") if settings.get("q_lora_rank") else 0,
        latent_dim=settings.size("kv_lora_rank"),
        key_dim=key_dim,
        value_dim=settings.size("v_head_dim"),
        rotary=rotary,
        interleaved=settings.flag("rope_interleave", True),
        scale=read_score_factor(settings) / math.sqrt(key_dim + rotary_dim),
        epsilon=_LATENT_EPSILON,
        bias=settings.flag("attention_bias", False),
    )
    return attention, max_positions


def _read_moe(settings: Settings, mlp: Mlp) -> Moe:
    size = settings.size("moe_intermediate_size")
    shared = replace(mlp, name="shared_experts", intermediate_size=size * settings.size("n_shared_experts"))
    return Moe(
        expert=replace(mlp, intermediate_size=size),
        experts=settings.size("n_routed_experts"),
        top_k=settings.size("num_experts_per_tok"),
        normalized=settings.flag("norm_topk_prob", True),
        router=Router(
            scoring="sigmoid",
            choice_bias="gate.e_score_correction_bias",
            groups=settings.size("n_group", 1),
            top_groups=settings.size("topk_group", 1),
            epsilon=1e-20,
            scale=settings.number("routed_scaling_factor", 1.8),
        ),
        shared=shared,
    )


def _read_sparse_layers(settings: Settings) -> list[bool]:
    layers = settings.size("num_hidden_layers")
    sparse = settings.choices("mlp_layer_types", {"dense": False, "sparse": True})
    if not sparse:
        dense = 0 if settings.get("first_k_dense_replace") == 0 else settings.size("first_k_dense_replace", 1)
        return [index >= dense for index in range(layers)]
    if len(sparse) != layers:
        raise SetupError(f"mlp_layer_types in config.json has {len(sparse)} entries, for {layers} layers")
    return sparse


def _gguf_config(meta: Metadata) -> dict[str, Any]:
    """The architecture is DeepSeek's too. What only those models use is refused."""
    meta.require(**{"rope.scaling.type": "none", "attention.temperature_scale": 0})
    # The converter names no gating function for this model, but only sigmoid routers have a bias.
    is_sigmoid = any(name.endswith(".exp_probs_b.bias") for name in meta.shapes)
    if not is_sigmoid or meta.get("expert_gating_func", _GGUF_SIGMOID) != _GGUF_SIGMOID:
        raise SetupError(
            f"{meta.file} has no sigmoid router; of deepseek2's models, GLM-4.7-Flash is supported"
        )
    rotary_dim = meta.size("rope.dimension_count")
    return common_config(meta) | {
        "q_lora_rank": meta.get("attention.q_lora_rank"),
        "kv_lora_rank": meta.size("attention.kv_lora_rank"),
        "qk_rope_head_dim": rotary_dim,
        "qk_nope_head_dim": meta.size("attention.key_length_mla") - rotary_dim,
        "v_head_dim": meta.size("attention.value_length_mla"),
        "partial_rotary_factor": None,
        "first_k_dense_replace": meta.get("leading_dense_block_count", 0),
        "n_routed_experts": meta.get("expert_count"),
        "n_shared_experts": meta.get("expert_shared_count"),
        "n_group": meta.get("expert_group_count"),
        "topk_group": meta.get("expert_group_used_count"),
        "norm_topk_prob": meta.get("expert_weights_norm", False),
        "routed_scaling_factor": meta.get("expert_weights_scale", 1),
    }


def _gguf_aliases(settings: Settings, name: str) -> Iterator[Source]:
    """The converter stacks the heads' matrices, in the absorbed form."""
    if found := HEAD_MATRIX.fullmatch(name):
        stack = in_layer(name, f"attn_{found['kind']}_b.weight")
        yield Source(stack, experts=settings.size("num_attention_heads"), expert=int(found["head"]))


GGUF = Gguf(
    architecture="deepseek2",
    config=_gguf_config,
    aliases=_gguf_aliases,
    names={
        "self_attn.q_a_proj": "attn_q_a",
        "self_attn.q_a_layernorm": "attn_q_a_norm",
        "self_attn.q_b_proj": "attn_q_b",
        "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
        "self_attn.kv_a_layernorm": "attn_kv_a_norm",
        "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
        **{f"mlp.shared_experts.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
    },
)
FAMILIES = {"glm4_moe_lite": Family(build, gguf=GGUF)}
