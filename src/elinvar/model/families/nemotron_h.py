"""Nemotron-H and Nemotron 3: each layer is one of Mamba-2, attention without rotation, an MLP, or experts."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from elinvar.backend.base import Activation
from elinvar.errors import SetupError
from elinvar.model.decoder import Decoder
from elinvar.model.families import granite_hybrid
from elinvar.model.families.family import Family
from elinvar.model.families.llama import ACTIVATIONS
from elinvar.model.gguf import Gguf, Metadata, common_config
from elinvar.model.layers import Embedding, LmHead, Mlp, Moe, RmsNorm, SelfAttention, Sublayer
from elinvar.model.layers.mamba2 import Mamba2, read_step_limits
from elinvar.model.layers.moe import Latent
from elinvar.model.layers.router import Router
from elinvar.model.layers.sublayer import Mixer
from elinvar.model.names import EMBEDDING, Source, stacked_experts
from elinvar.model.settings import Settings

_ACTIVATIONS: dict[str, Activation] = {"relu2": "relu2", **ACTIVATIONS}
_LETTERS = {
    **dict.fromkeys(["mamba", "linear_attention"], "M"),
    **dict.fromkeys(["attention", "full_attention"], "*"),
    "mlp": "-",
    "moe": "E",
}
"""Each kind of layer, as `hybrid_override_pattern` writes it."""


def build(settings: Settings) -> Decoder:
    settings.refuse("block_configs", "layers of one kind must have the same shape")
    settings.refuse("per_layer_config", "layers of one kind must have the same shape")
    settings = settings.over(hidden_size=4096, layer_norm_epsilon=1e-5)
    hidden_size = settings.size("hidden_size")
    norm = RmsNorm("norm", hidden_size, settings.number("layer_norm_epsilon"))
    pattern = _read_pattern(settings)
    mixers = {letter: _MIXERS[letter](settings) for letter in dict.fromkeys(pattern)}

    def aliases(name: str) -> Iterator[Source]:
        if name == EMBEDDING:
            yield Source("model.embeddings.weight")
        elif isinstance(moe := mixers.get("E"), Moe):
            yield from stacked_experts(name, moe.experts, moe.expert.intermediate_size)

    return Decoder(
        embedding=Embedding(settings.size("vocab_size", 131072), hidden_size),
        layers=[(Sublayer(norm, mixers[letter]),) for letter in pattern],
        norm=replace(norm, name="model.norm_f"),
        lm_head=LmHead(settings.flag("tie_word_embeddings", False)),
        max_positions=settings.size("max_position_embeddings", 4096),
        aliases=aliases,
    )


def _build_omni(settings: Settings) -> Decoder:
    """Released files call the text model's settings `llm_config`."""
    name = "llm_config" if settings.get("llm_config") and not settings.get("text_config") else "text_config"
    if not settings.get(name):
        raise SetupError("text_config in config.json is missing")
    return build(settings.section(name))


def _read_pattern(settings: Settings) -> str:
    """A letter for each layer."""
    listed = settings.choices("layers_block_type", _LETTERS) or settings.choices("layer_types", _LETTERS)
    pattern = "".join(listed) or settings.get("hybrid_override_pattern")
    if not isinstance(pattern, str) or not set(pattern) <= set(_MIXERS) or not {"M", "*"} & set(pattern):
        raise SetupError(
            "layers_block_type or hybrid_override_pattern in config.json must list the layers, with some of "
            f"Mamba (M) or attention (*), and any MLPs (-) and experts (E), but gives {repr(pattern)[:80]}"
        )
    return pattern


def _mamba(settings: Settings) -> Mamba2:
    settings.require(mamba_hidden_act=("silu", "swish"))
    # Early files have other names, which Transformers prefers.
    early_names = {
        "n_groups": "mamba_n_groups",
        "conv_kernel": "mamba_d_conv",
        "time_step_limit": "mamba_dt_limit",
        "use_conv_bias": "mamba_conv_bias",
    }
    settings = settings.replacing(
        **{name: settings.get(early) for name, early in early_names.items() if early in settings.values}
    )
    return Mamba2(
        name="mixer",
        hidden_size=settings.size("hidden_size"),
        heads=settings.size("mamba_num_heads", 128),
        head_dim=settings.size("mamba_head_dim", 64),
        groups=settings.size("n_groups", 8),
        state_size=settings.size("ssm_state_size", 128),
        taps=settings.size("conv_kernel", 4),
        norm_epsilon=settings.number("layer_norm_epsilon"),
        conv_bias=settings.flag("use_conv_bias", True),
        bias=settings.flag("use_bias", False),
        step_limits=read_step_limits(settings),
    )


def _attention(settings: Settings) -> SelfAttention:
    settings.require(attention_bias=False)
    settings.refuse("sliding_window", "Nemotron's attention sees every position")
    heads = settings.size("num_attention_heads", 32)
    return SelfAttention(
        name="mixer",
        hidden_size=settings.size("hidden_size"),
        heads=heads,
        kv_heads=settings.over(num_key_value_heads=8).size("num_key_value_heads", heads),
        head_dim=settings.size("head_dim", settings.get("attention_head_dim", 128)),
        rotary=None,
    )


def _mlp(settings: Settings, size: str = "intermediate_size") -> Mlp:
    return Mlp(
        name="mixer",
        hidden_size=settings.size("hidden_size"),
        intermediate_size=settings.size(size),
        activation=settings.choice("mlp_hidden_act", _ACTIVATIONS, "relu2"),
        gated=False,
        bias=settings.flag("mlp_bias", False),
    )


def _moe(settings: Settings) -> Moe:
    settings.require(n_shared_experts=1)
    shared = replace(_mlp(settings, "moe_shared_expert_intermediate_size"), name="shared_experts")
    expert = replace(_mlp(settings, "moe_intermediate_size"), bias=False)
    latent = None
    if settings.get("moe_latent_size"):
        latent = Latent(shared.hidden_size, shared.bias)
        expert = replace(expert, hidden_size=settings.size("moe_latent_size"))
    router = Router(
        scoring="sigmoid",
        choice_bias="gate.e_score_correction_bias",
        groups=settings.size("n_group", 1),
        top_groups=settings.size("topk_group", 1),
        epsilon=1e-20,
        scale=settings.number("routed_scaling_factor", 1.0),
    )
    return Moe(
        name="mixer",
        expert=expert,
        experts=settings.size("n_routed_experts", settings.get("num_local_experts", 8)),
        top_k=settings.size("num_experts_per_tok", 2),
        normalized=settings.flag("norm_topk_prob", True),
        router=router,
        shared=shared,
        latent=latent,
    )


_MIXERS: dict[str, Callable[[Settings], Mixer]] = {"M": _mamba, "*": _attention, "-": _mlp, "E": _moe}

_GGUF_NAMES = {
    "model.norm_f": "output_norm",
    "norm": "attn_norm",
    "mixer.o_proj": "attn_output",
    "mixer.gate": "ffn_gate_inp",
    "mixer.gate.e_score_correction_bias": "exp_probs_b.bias",
    "mixer.fc1_latent_proj": "ffn_latent_down",
    "mixer.fc2_latent_proj": "ffn_latent_up",
    **{f"mixer.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"mixer.{part}_proj": f"ffn_{part}" for part in ("up", "down")},
    **{f"mixer.experts.{part}_proj": f"ffn_{part}_exps" for part in ("up", "down")},
    **{f"mixer.shared_experts.{part}_proj": f"ffn_{part}_shexp" for part in ("up", "down")},
    **granite_hybrid.mamba_gguf_names("mixer"),
}
_GGUF_LETTERS = {"attn_output": "*", "ffn_up": "-", "ffn_gate_inp": "E"}
"""A tensor that only one kind of layer has."""


def _gguf_pattern(meta: Metadata) -> str:
    """The tensors tell the layers apart. The metadata overlooks MLPs if the config mentioned experts."""

    def letter(layer: int) -> str:
        found = (kind for name, kind in _GGUF_LETTERS.items() if f"blk.{layer}.{name}.weight" in meta.shapes)
        return next(found, "M")

    return "".join(map(letter, range(meta.layers)))


def _gguf_config(meta: Metadata) -> dict[str, Any]:
    config = common_config(meta) | granite_hybrid.mamba_gguf_config(meta)
    pattern = _gguf_pattern(meta)
    if "-" in pattern:
        config["intermediate_size"] = meta.shapes[f"blk.{pattern.index('-')}.ffn_up.weight"][0]
    if "E" in pattern:
        config |= _gguf_moe_config(meta)
    meta.refuse("attention.scale", "Nemotron scales attention by the size of its heads")
    return config | {
        "hybrid_override_pattern": pattern,
        "layer_norm_epsilon": meta.get("attention.layer_norm_epsilon", config["rms_norm_eps"]),
        "num_key_value_heads": max(meta.per_layer("attention.head_count_kv", 0)) or None,
        "mamba_num_heads": config["mamba_n_heads"],
        "mamba_head_dim": config["mamba_d_head"],
        "ssm_state_size": config["mamba_d_state"],
        "use_bias": config["mamba_proj_bias"],
        "mlp_bias": any(name.endswith((".ffn_up.bias", ".ffn_up_shexp.bias")) for name in meta.shapes),
    }


def _gguf_moe_config(meta: Metadata) -> dict[str, Any]:
    return {
        "n_routed_experts": meta.size("expert_count"),
        "num_experts_per_tok": meta.size("expert_used_count"),
        "moe_intermediate_size": meta.size("expert_feed_forward_length"),
        "n_shared_experts": meta.get("expert_shared_count"),
        "moe_shared_expert_intermediate_size": meta.size("expert_shared_feed_forward_length"),
        "moe_latent_size": meta.get("moe_latent_size"),
        "n_group": meta.get("expert_group_count") or 1,
        "topk_group": meta.get("expert_group_used_count") or 1,
        "norm_topk_prob": meta.flag("expert_weights_norm", False),
        "routed_scaling_factor": meta.get("expert_weights_scale") or 1.0,
    }


_GGUF = Gguf(
    architecture="nemotron_h", config=_gguf_config, names=_GGUF_NAMES, restore=granite_hybrid.restore
)
FAMILIES = {
    "nemotron_h": Family(build, gguf=(_GGUF, replace(_GGUF, architecture="nemotron_h_moe"))),
    "nemotron_h_omni": Family(
        _build_omni,
        left_out=lambda settings: ("mlp1.*", "sound_*"),
        other_names=("NemotronH_Nano_Omni_Reasoning_V3", "NemotronH_Nano_VL_V2"),
    ),
}
