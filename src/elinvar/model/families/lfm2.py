"""LFM2 and LFM2.5, dense or with experts. Most layers are short convolutions, and the others attend."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from elinvar.errors import SetupError
from elinvar.model.decoder import Decoder
from elinvar.model.families.family import Family, multimodal
from elinvar.model.families.llama import LlamaConfig
from elinvar.model.gguf import Gguf, Metadata, common_config
from elinvar.model.layers import Layer, Mlp, Moe, Sublayer
from elinvar.model.layers.router import Router
from elinvar.model.layers.short_conv import ShortConv
from elinvar.model.layers.sublayer import Mixer
from elinvar.model.names import Source, renamed, stacked_experts
from elinvar.model.settings import Settings

_DEFAULTS = {
    "vocab_size": 65536,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 128000,
    "rope_theta": 1e6,
}
_MLP_NAMES = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
_GGUF_SIGMOID = 2


def build(settings: Settings) -> Decoder:
    settings = settings.over(**_DEFAULTS, hidden_size=2560, block_ffn_dim_multiplier=1.0)
    config = read_config(settings.replacing(intermediate_size=_read_intermediate_size(settings)))
    return _hybrid(settings, config, [mlp(config)] * config.layers)


def build_moe(settings: Settings) -> Decoder:
    settings = settings.over(**_DEFAULTS, hidden_size=2048, intermediate_size=7168, num_dense_layers=2)
    config = read_config(settings)
    moe = Moe(
        name="feed_forward",
        expert=replace(config.mlp(), intermediate_size=settings.size("moe_intermediate_size", 1792)),
        experts=settings.size("num_experts", 32),
        top_k=settings.size("num_experts_per_tok", 4),
        normalized=settings.flag("norm_topk_prob", True),
        router=Router(
            scoring="sigmoid",
            choice_bias="expert_bias" if settings.flag("use_expert_bias", True) else None,
            epsilon=1e-6,
            scale=settings.number("routed_scaling_factor", 1.0),
        ),
    )
    dense = settings.size("num_dense_layers") if settings.get("num_dense_layers") else 0
    feed_forwards: list[Mixer] = [mlp(config) if index < dense else moe for index in range(config.layers)]

    def aliases(name: str) -> Iterator[Source]:
        if ".experts." in name:
            yield Source(renamed(name, _MLP_NAMES))
            yield from stacked_experts(name, moe.experts, moe.expert.intermediate_size)

    return replace(_hybrid(settings, config, feed_forwards), aliases=aliases)


def _hybrid(settings: Settings, config: LlamaConfig, feed_forwards: Sequence[Mixer]) -> Decoder:
    conv = read_conv(settings, config, taps=3)
    q_norm, k_norm = config.qk_norms()
    attention = replace(
        config.attention(),
        output_name="out_proj",
        qk_norms=(replace(q_norm, name="q_layernorm"), replace(k_norm, name="k_layernorm")),
        qkv_bias=False,
        output_bias=False,
    )
    settings = settings.replacing(layer_types=settings.items("layer_types") or _read_older_types(settings))
    operators = read_operators(settings, {"conv": conv, "full_attention": attention})
    layers = [
        (Sublayer(config.norm("operator_norm"), operator), Sublayer(config.norm("ffn_norm"), feed_forward))
        for operator, feed_forward in zip(operators, feed_forwards, strict=True)
    ]
    return decoder(config, layers)


def decoder(config: LlamaConfig, layers: Sequence[Layer]) -> Decoder:
    return replace(config.decoder(layers), norm=config.norm("model.embedding_norm"))


def mlp(config: LlamaConfig) -> Mlp:
    return replace(config.mlp(), name="feed_forward", modules=("w1", "w3", "w2"))


def read_config(settings: Settings) -> LlamaConfig:
    settings.require(block_use_swiglu=True, hidden_act=("silu", "swish"))
    settings = _with_tie(settings)
    return LlamaConfig.read(
        settings.replacing(rms_norm_eps=settings.number("norm_eps", 1e-5), mlp_bias=False)
    )


def read_conv(settings: Settings, config: LlamaConfig, taps: int) -> ShortConv:
    return ShortConv(
        hidden_size=config.hidden_size,
        taps=settings.size("conv_L_cache", taps),
        bias=settings.flag("conv_bias", False),
    )


def read_operators(settings: Settings, kinds: dict[str, Mixer]) -> list[Mixer]:
    """Each layer's mixer of tokens, by `layer_types`."""
    operators = settings.choices("layer_types", kinds)
    if len(operators) != (layers := settings.size("num_hidden_layers")):
        raise SetupError(f"layer_types in config.json has {len(operators)} entries, for {layers} layers")
    return operators


def _read_older_types(settings: Settings) -> list[str]:
    """`layer_types`, from the list of the layers that attend. Without one, all do."""
    layers = range(settings.size("num_hidden_layers"))
    attending = layers if settings.get("full_attn_idxs") is None else settings.items("full_attn_idxs")
    if any(index not in layers for index in attending):
        raise SetupError(f"full_attn_idxs in config.json must list indices of its {len(layers)} layers")
    return ["full_attention" if index in attending else "conv" for index in layers]


def _with_tie(settings: Settings) -> Settings:
    """The older `tie_embedding` overrules `tie_word_embeddings`."""
    tied = settings.flag("tie_embedding", settings.flag("tie_word_embeddings", True))
    return settings.replacing(tie_word_embeddings=tied)


def _read_intermediate_size(settings: Settings) -> int:
    """The dense model's config may give a size that has yet to be scaled and rounded up."""
    size = settings.size("block_ff_dim", settings.size("intermediate_size", 12288))
    if not settings.flag("block_auto_adjust_ff_dim", True):
        return size
    size = 2 * size // 3
    if settings.get("block_ffn_dim_multiplier") is None:
        return size
    size = int(min(size * settings.number("block_ffn_dim_multiplier"), 1 << 32))
    return size + -size % settings.size("block_multiple_of", 256)


def _build_multimodal(settings: Settings) -> Decoder:
    """The wrapper's config decides the tie, under either name."""
    return multimodal(lambda text: build(text.replacing(tie_embedding=None)))(_with_tie(settings))


GGUF_NAMES = {
    "operator_norm": "attn_norm",
    "ffn_norm": "ffn_norm",
    "conv.conv": "shortconv.conv",
    "conv.in_proj": "shortconv.in_proj",
    "conv.out_proj": "shortconv.out_proj",
    "feed_forward.w1": "ffn_gate",
    "feed_forward.w3": "ffn_up",
    "feed_forward.w2": "ffn_down",
}
_GGUF_NAMES = GGUF_NAMES | {
    "model.embedding_norm": "token_embd_norm",
    "self_attn.q_layernorm": "attn_q_norm",
    "self_attn.k_layernorm": "attn_k_norm",
    "self_attn.out_proj": "attn_output",
    "feed_forward.gate": "ffn_gate_inp",
    "feed_forward.expert_bias": "exp_probs_b.bias",
    "feed_forward.experts.gate_proj": "ffn_gate_exps",
    "feed_forward.experts.up_proj": "ffn_up_exps",
    "feed_forward.experts.down_proj": "ffn_down_exps",
}


def gguf_config(meta: Metadata) -> dict[str, Any]:
    config = common_config(meta)
    kv_heads = meta.per_layer("attention.head_count_kv")
    return config | {
        "layer_types": ["full_attention" if heads else "conv" for heads in kv_heads],
        "num_key_value_heads": max(kv_heads) or None,
        "norm_eps": config["rms_norm_eps"],
        "conv_L_cache": meta.size("shortconv.l_cache"),
        "block_auto_adjust_ff_dim": False,
    }


def _gguf_dense_config(meta: Metadata) -> dict[str, Any]:
    meta.refuse("attention.sliding_window", "only LFM3 has sliding layers")
    return gguf_config(meta)


def _gguf_moe_config(meta: Metadata) -> dict[str, Any]:
    meta.require(expert_gating_func=_GGUF_SIGMOID)
    return _gguf_dense_config(meta) | {
        "num_dense_layers": meta.get("leading_dense_block_count", 0),
        "use_expert_bias": any(name.endswith(".exp_probs_b.bias") for name in meta.shapes),
        "routed_scaling_factor": meta.get("expert_weights_scale") or 1.0,
    }


FAMILIES = {
    "lfm2": Family(build, gguf=Gguf(architecture="lfm2", config=_gguf_dense_config, names=_GGUF_NAMES)),
    "lfm2_moe": Family(
        build_moe, gguf=Gguf(architecture="lfm2moe", config=_gguf_moe_config, names=_GGUF_NAMES)
    ),
    "lfm2_vl": Family(_build_multimodal),
}
