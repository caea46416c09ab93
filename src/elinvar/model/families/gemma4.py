"""Gemma 4: sliding and full layers with heads of different sizes, of which the late ones may share KV.

The small models add per-layer embeddings, and one large model has experts beside each MLP.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from elinvar.errors import SetupError
from elinvar.model.decoder import Decoder
from elinvar.model.families import gemma2
from elinvar.model.families.family import Family, multimodal
from elinvar.model.families.llama import ACTIVATIONS, read_windows
from elinvar.model.gguf import Gguf, Metadata, common_config
from elinvar.model.layers import Embedding, Layer, LmHead, Mlp, Moe, RmsNorm, SelfAttention, Sublayer
from elinvar.model.layers.mlp_beside_experts import MlpBesideExperts
from elinvar.model.layers.per_layer_embedding import PerLayerEmbedding, PerLayerInput
from elinvar.model.layers.rotary import Rotary, read_rotary
from elinvar.model.layers.router import Router
from elinvar.model.names import no_aliases, stacked_experts
from elinvar.model.settings import Settings

_DEFAULTS = gemma2.DEFAULTS | {
    "vocab_size": 262144,
    "num_hidden_layers": 30,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
}
_DEFAULT_ROTARY = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


def build(settings: Settings) -> Decoder:
    settings = settings.over(**_DEFAULTS)
    settings.require(use_bidirectional_attention=("vision", False), attn_logit_softcapping=0)
    hidden_size = settings.size("hidden_size")
    vocab_size = settings.size("vocab_size")
    per_layer = _read_per_layer_embedding(settings)
    layers = [
        _layer(settings, index, attention, per_layer)
        for index, attention in enumerate(_read_attentions(settings))
    ]
    aliases = no_aliases
    if settings.flag("enable_moe_block", False):
        aliases = partial(
            stacked_experts, experts=settings.size("num_experts"), size=settings.size("moe_intermediate_size")
        )
    return Decoder(
        embedding=Embedding(vocab_size, hidden_size, scale=math.sqrt(hidden_size)),
        per_layer_embedding=per_layer,
        layers=layers,
        norm=_norm(settings, "model.norm"),
        lm_head=LmHead(
            settings.flag("tie_word_embeddings", True), settings.number_or_zero("final_logit_softcapping")
        ),
        max_positions=settings.size("max_position_embeddings"),
        aliases=aliases,
    )


def build_unified(settings: Settings) -> Decoder:
    """The text model of those that have no towers. It has neither per-layer embeddings nor experts."""
    settings.require(hidden_size_per_layer_input=0, enable_moe_block=False)
    return build(
        settings.over(max_position_embeddings=262144, sliding_window=1024, hidden_size_per_layer_input=0)
    )


def _layer(
    settings: Settings, index: int, attention: SelfAttention, per_layer: PerLayerEmbedding | None
) -> Layer:
    is_wide = attention.kv_source is not None and settings.flag("use_double_wide_mlp", False)
    mlp = Mlp(
        hidden_size=attention.hidden_size,
        intermediate_size=settings.size("intermediate_size") * (2 if is_wide else 1),
        activation=settings.choice("hidden_activation", ACTIVATIONS, "gelu_pytorch_tanh"),
    )
    norm = partial(_norm, settings)
    sublayers = [Sublayer(norm("input_layernorm"), attention, norm("post_attention_layernorm"))]
    if settings.flag("enable_moe_block", False):
        both = MlpBesideExperts(mlp, _read_moe(settings, mlp), _epsilon(settings))
        sublayers.append(Sublayer(None, both, norm("post_feedforward_layernorm")))
    else:
        sublayers.append(Sublayer(norm("pre_feedforward_layernorm"), mlp, norm("post_feedforward_layernorm")))
    if per_layer:
        mixer = PerLayerInput(
            index=index, hidden_size=mlp.hidden_size, size=per_layer.size, activation=mlp.activation
        )
        sublayers.append(Sublayer(None, mixer, norm("post_per_layer_input_norm")))
    return (*sublayers[:-1], replace(sublayers[-1], scalar="layer_scalar"))


def _read_attentions(settings: Settings) -> list[SelfAttention]:
    windows = read_windows(settings, lambda index: (index + 1) % 6 != 0)
    windows[-1] = 0  # Transformers makes it a full layer, whatever `layer_types` says.
    first_reader = _first_reader(settings)
    bias = settings.flag("attention_bias", False)
    rotaries: dict[tuple[int, int], Rotary] = {}
    attentions: list[SelfAttention] = []
    for index, (window, own) in enumerate(zip(windows, _read_layer_settings(settings, windows), strict=True)):
        head_dim = own.size("head_dim")
        if (window, head_dim) not in rotaries:
            rotaries[window, head_dim] = _read_rotary(settings, window, head_dim)
        attention = SelfAttention(
            hidden_size=settings.size("hidden_size"),
            heads=settings.size("num_attention_heads"),
            kv_heads=own.size("num_key_value_heads"),
            head_dim=head_dim,
            rotary=rotaries[window, head_dim],
            window=window,
            scale=1.0,
            qkv_bias=bias,
            output_bias=bias,
            qk_norms=(
                RmsNorm("q_norm", head_dim, _epsilon(settings)),
                RmsNorm("k_norm", head_dim, _epsilon(settings)),
            ),
            value_norm=True,
            keys_are_values=not window and settings.flag("attention_k_eq_v", False),
        )
        attentions.append(
            attention if index < first_reader else _as_reader(attention, attentions[:first_reader])
        )
    return attentions


def _first_reader(settings: Settings) -> int:
    """The index of the first layer without keys and values of its own."""
    shared = settings.size("num_kv_shared_layers") if settings.get("num_kv_shared_layers") else 0
    return max(0, settings.over(**_DEFAULTS).size("num_hidden_layers") - shared)


def _as_reader(attention: SelfAttention, storing: list[SelfAttention]) -> SelfAttention:
    """Makes it read the keys and values of the last layer of its kind that has any."""
    sources = [index for index, other in enumerate(storing) if other.window == attention.window]
    if not sources or storing[sources[-1]] != attention:
        raise SetupError(
            "num_kv_shared_layers in config.json leaves a layer without an earlier one of its kind and "
            "shape, whose keys and values it could read"
        )
    return replace(attention, kv_source=sources[-1], value_norm=False, keys_are_values=False)


def _read_layer_settings(settings: Settings, windows: list[int]) -> list[Settings]:
    """Each layer's head size and KV heads: from `per_layer_config`, or the older settings for full layers."""
    if "per_layer_config" not in settings.values:
        full = settings.replacing(head_dim=settings.size("global_head_dim", 512))
        if settings.flag("attention_k_eq_v", False) and settings.get("num_global_key_value_heads"):
            full = full.replacing(num_key_value_heads=settings.size("num_global_key_value_heads"))
        return [settings if window else full for window in windows]
    by_layer = settings.section("per_layer_config")
    layers = [settings] * len(windows)
    for key in by_layer.values:
        if not (key.isdecimal() and int(key) < len(windows)):
            raise SetupError(
                f"per_layer_config in config.json has the key {key!r}, which is no layer's index"
            )
        changes = by_layer.section(key).values
        if unknown := changes.keys() - {"head_dim", "num_key_value_heads"}:
            raise SetupError(
                f"{min(unknown)} in config.json's per_layer_config is not supported; layers may differ in "
                "head_dim and num_key_value_heads"
            )
        layers[int(key)] = settings.replacing(**changes)
    return layers


def _read_rotary(settings: Settings, window: int, head_dim: int) -> Rotary:
    by_kind = settings.replacing(rope_parameters=settings.get("rope_parameters", _DEFAULT_ROTARY))
    section = by_kind.section("rope_parameters").section("sliding_attention" if window else "full_attention")
    section.number("rope_theta")  # It has no default here.
    if section.get("rope_type") != "proportional":
        section.require(partial_rotary_factor=1)
    own = {
        "rope_parameters": section.values,
        "max_position_embeddings": settings.size("max_position_embeddings"),
    }
    rotary, _ = read_rotary(Settings(own, settings.context), head_dim)
    return rotary


def _read_per_layer_embedding(settings: Settings) -> PerLayerEmbedding | None:
    if not settings.get("hidden_size_per_layer_input"):
        return None
    rows = settings.size("vocab_size_per_layer_input", 262144)
    if rows < settings.size("vocab_size"):
        raise SetupError("vocab_size_per_layer_input in config.json must be at least vocab_size")
    return PerLayerEmbedding(
        vocab_size=rows,
        hidden_size=settings.size("hidden_size"),
        layers=settings.size("num_hidden_layers"),
        size=settings.size("hidden_size_per_layer_input"),
        epsilon=_epsilon(settings),
    )


def _read_moe(settings: Settings, mlp: Mlp) -> Moe:
    return Moe(
        name="",
        expert=replace(mlp, intermediate_size=settings.size("moe_intermediate_size")),
        experts=settings.size("num_experts"),
        top_k=settings.size("top_k_experts"),
        normalized=True,
        router=Router(name="router.proj", expert_scales="router.per_expert_scale"),
    )


def _norm(settings: Settings, name: str) -> RmsNorm:
    return RmsNorm(name, settings.size("hidden_size"), _epsilon(settings))


def _epsilon(settings: Settings) -> float:
    return settings.number("rms_norm_eps", 1e-6)


def _left_out(settings: Settings) -> Iterator[str]:
    """Checkpoints may keep the key and value weights of the layers that read another's."""
    for index in range(_first_reader(settings), settings.over(**_DEFAULTS).size("num_hidden_layers")):
        yield f"model.layers.{index}.self_attn.[kv]_*"
        yield f"blk.{index}.attn_[kv][._]*"


def _gguf_config(meta: Metadata) -> dict[str, Any]:
    meta.require(**{"rope.scaling.type": "none"})
    if not meta.items("attention.sliding_window_pattern"):
        raise SetupError(f"attention.sliding_window_pattern in {meta.file} is missing")
    slides = meta.per_layer("attention.sliding_window_pattern")
    sliding_dim = meta.size("attention.key_length_swa")
    meta.require(**{"rope.dimension_count": meta.head_dim, "rope.dimension_count_swa": sliding_dim})
    kv_heads = meta.per_layer("attention.head_count_kv")
    widths = meta.per_layer("feed_forward_length")
    first_full = next((index for index, is_sliding in enumerate(slides) if not is_sliding), 0)
    table = meta.shapes.get("per_layer_token_embd.weight", ())
    return common_config(meta) | {
        "layer_types": ["sliding_attention" if is_sliding else "full_attention" for is_sliding in slides],
        "per_layer_config": {
            str(index): {
                "head_dim": sliding_dim if is_sliding else meta.head_dim,
                "num_key_value_heads": heads,
            }
            for index, (is_sliding, heads) in enumerate(zip(slides, kv_heads, strict=True))
        },
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "num_kv_shared_layers": meta.get("attention.shared_kv_layers"),
        "attention_k_eq_v": not any(
            f"blk.{first_full}.attn_{name}.weight" in meta.shapes for name in ("v", "qkv")
        ),
        "hidden_size_per_layer_input": meta.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": table[0] if table else None,
        "enable_moe_block": bool(meta.get("expert_count")),
        "top_k_experts": meta.get("expert_used_count"),
        "final_logit_softcapping": meta.get("final_logit_softcapping"),
        "rope_scaling": None,
        "rope_parameters": {
            "sliding_attention": {"rope_theta": meta.get("rope.freq_base_swa", 1e4)},
            "full_attention": {
                "rope_type": "proportional",
                "rope_theta": meta.get("rope.freq_base", 1e6),
                "partial_rotary_factor": _gguf_turning_share(meta),
            },
        },
    }


def _gguf_turning_share(meta: Metadata) -> float:
    """The converter stores a divisor for each frequency: 1, or a huge one for those that stand still."""
    divisors = meta.vectors.get("rope_freqs.weight", [])
    turning = divisors.count(1)
    if 2 * len(divisors) != meta.head_dim or not all(divisor >= 1e20 for divisor in divisors[turning:]):
        raise SetupError(f"rope_freqs.weight in {meta.file} is missing, or is not proportional rotary")
    # Half a frequency more keeps the count from being rounded down.
    return min(1, (turning + 0.5) / len(divisors))


GGUF = Gguf(
    architecture="gemma4",
    config=_gguf_config,
    names=gemma2.GGUF_NAMES
    | {
        "model.embed_tokens_per_layer": "per_layer_token_embd",
        "model.per_layer_model_projection": "per_layer_model_proj",
        "model.per_layer_projection_norm": "per_layer_proj_norm",
        "per_layer_input_gate": "inp_gate",
        "per_layer_projection": "proj",
        "post_per_layer_input_norm": "post_norm",
        "layer_scalar": "layer_output_scale.weight",
        "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
        "post_feedforward_layernorm_1": "post_ffw_norm_1",
        "post_feedforward_layernorm_2": "post_ffw_norm_2",
        "router.proj": "ffn_gate_inp",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
        **{f"experts.{part}_proj": f"ffn_{part}_exps" for part in ("gate", "up", "down")},
    },
)
FAMILIES = {
    "gemma4": Family(multimodal(build, tied=True), left_out=_left_out),
    "gemma4_text": Family(build, gguf=GGUF, left_out=_left_out),
    "gemma4_unified": Family(multimodal(build_unified, tied=True), left_out=_left_out),
    "gemma4_unified_text": Family(build_unified, left_out=_left_out),
}
