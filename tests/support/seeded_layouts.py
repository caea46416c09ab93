"""The settings and the tensors of the seeded checkpoints whose families do not have Llama's layout.

Tensors have the names of the published checkpoints, as patterns for `expand`. The golden digests depend on
every entry, so add to them and change none.
"""

import re
from typing import NamedTuple

from tests.support import tiny

HIDDEN, INNER, HEADS, KV_HEADS, HEAD_DIM = 96, 64, 4, 2, 16
EXPERTS, EXPERT_INNER = 4, 32
SIZES = {
    "vocab_size": tiny.TOKENS,
    "hidden_size": HIDDEN,
    "intermediate_size": INNER,
    # From eight layers on, int4 keeps some matrices at 8 bits.
    "num_hidden_layers": 8,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD_DIM,
    "max_position_embeddings": 4096,
    "eos_token_id": tiny.END,
}
ALL = "{0..7}"
SLIDING, FULL = "sliding_attention", "full_attention"
EMBEDDING = {"model.embed_tokens.weight": (tiny.TOKENS, HIDDEN)}
TIED = EMBEDDING | {"model.norm.weight": (HIDDEN,)}
HEAD = {"lm_head.weight": (tiny.TOKENS, HIDDEN)}
YARN = {"rope_type": "yarn", "rope_theta": 20000.0, "factor": 8.0, "original_max_position_embeddings": 64}


class Layout(NamedTuple):
    config: dict
    tensors: dict


def _layers(indices, tensors):
    return {f"model.layers.{indices}.{name}": shape for name, shape in tensors.items()}


def _norms(names):
    return {f"{names}.weight": (HIDDEN,)}


def _attention(module="self_attn", head_dim=HEAD_DIM, kv_heads=KV_HEADS, kv="{k,v}", output="o_proj"):
    return {
        f"{module}.q_proj.weight": (HEADS * head_dim, HIDDEN),
        **({f"{module}.{kv}_proj.weight": (kv_heads * head_dim, HIDDEN)} if kv else {}),
        f"{module}.{output}.weight": (HIDDEN, HEADS * head_dim),
    }


def _mlp(module="mlp", inner=INNER, ups="{gate,up}_proj", down="down_proj", hidden=HIDDEN):
    return {f"{module}.{ups}.weight": (inner, hidden), f"{module}.{down}.weight": (hidden, inner)}


def _stacked_experts(module):
    return {
        f"{module}.gate_up_proj": (EXPERTS, 2 * EXPERT_INNER, HIDDEN),
        f"{module}.down_proj": (EXPERTS, HIDDEN, EXPERT_INNER),
    }


def _with_biases(weights):
    return weights | {name.replace(".weight", ".bias"): shape[:1] for name, shape in weights.items()}


def _under(root, tensors):
    return {re.sub(r"^model\.", root, name): shape for name, shape in tensors.items()}


def _multimodal(model_type, text):
    tensors = _under("model.language_model.", text.tensors)
    return Layout({"model_type": model_type, "text_config": text.config}, tensors)


TWO_NORMS = _norms("{input,post_attention}_layernorm")
FOUR_NORMS = _norms("{input,post_attention,pre_feedforward,post_feedforward}_layernorm")


def _qwen(model_type, joined=False, experts=None):
    """Two key heads of 16 and four value heads of 24."""
    config = SIZES | {
        "model_type": model_type,
        "full_attention_interval": 4,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 24,
        "rope_parameters": {"rope_theta": 20000.0, "partial_rotary_factor": 0.25},
    }
    projections = {"in_proj_qkvz": 256, "in_proj_ba": 8}
    if not joined:
        projections = {"in_proj_qkv": 160, "in_proj_z": 96, "in_proj_{a,b}": 4}
    delta_net = {f"linear_attn.{name}.weight": (rows, HIDDEN) for name, rows in projections.items()} | {
        "linear_attn.conv1d.weight": (160, 1, 4),
        "linear_attn.{A_log,dt_bias}": (4,),
        "linear_attn.norm.weight": (24,),
        "linear_attn.out_proj.weight": (HIDDEN, 96),
    }
    attention = _attention() | {
        "self_attn.q_proj.weight": (2 * HEADS * HEAD_DIM, HIDDEN),
        "self_attn.{q,k}_norm.weight": (HEAD_DIM,),
    }
    feed_forward = _mlp()
    if experts:
        config |= {"num_experts": EXPERTS, "num_experts_per_tok": 2}
        config |= {"moe_intermediate_size": EXPERT_INNER, "shared_expert_intermediate_size": INNER}
        gates = {"mlp.gate.weight": (EXPERTS, HIDDEN), "mlp.shared_expert_gate.weight": (1, HIDDEN)}
        feed_forward = experts | gates | _mlp("mlp.shared_expert")
    tensors = _layers("{0..2,4..6}", delta_net) | _layers("{3,7}", attention)
    return Layout(config, TIED | HEAD | tensors | _layers(ALL, TWO_NORMS | feed_forward))


GEMMA4 = SIZES | {
    "model_type": "gemma4_text",
    "global_head_dim": 32,
    "sliding_window": 37,
    "layer_types": [SLIDING, FULL] * 4,
    "final_logit_softcapping": 5.0,
}
GEMMA4_LAYERS = _layers(ALL, FOUR_NORMS | {"layer_scalar": (1,)})


def _gemma4_attention(head_dim, kv_heads, kv="{k,v}"):
    norms = "{q,k}_norm" if kv else "q_norm"
    return _attention("self_attn", head_dim, kv_heads, kv) | {f"self_attn.{norms}.weight": (head_dim,)}


def _gemma4_small():
    config = GEMMA4 | {
        "num_key_value_heads": 1,
        "num_kv_shared_layers": 4,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 12,
        "vocab_size_per_layer_input": tiny.TOKENS,
    }
    per_layer = {
        "per_layer_input_gate.weight": (12, HIDDEN),
        "per_layer_projection.weight": (HIDDEN, 12),
        "post_per_layer_input_norm.weight": (HIDDEN,),
    }
    tensors = {
        "model.embed_tokens_per_layer.weight": (tiny.TOKENS, 8 * 12),
        "model.per_layer_model_projection.weight": (8 * 12, HIDDEN),
        "model.per_layer_projection_norm.weight": (12,),
        **_layers(ALL, per_layer),
        **_layers("{0,2}", _gemma4_attention(HEAD_DIM, 1) | _mlp()),
        **_layers("{1,3}", _gemma4_attention(32, 1) | _mlp()),
        **_layers("{4,6}", _gemma4_attention(HEAD_DIM, 1, kv=None) | _mlp(inner=2 * INNER)),
        **_layers("{5,7}", _gemma4_attention(32, 1, kv=None) | _mlp(inner=2 * INNER)),
    }
    return Layout(config, TIED | GEMMA4_LAYERS | tensors)


def _gemma4_large(has_experts):
    config = GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
    config["hidden_size_per_layer_input"] = 0
    feed_forward = _mlp()
    if has_experts:
        config |= {"enable_moe_block": True, "num_experts": EXPERTS, "top_k_experts": 2}
        config["moe_intermediate_size"] = EXPERT_INNER
        feed_forward |= _stacked_experts("experts") | {
            "router.proj.weight": (EXPERTS, HIDDEN),
            "router.scale": (HIDDEN,),
            "router.per_expert_scale": (EXPERTS,),
            **_norms("{pre_feedforward_layernorm_2,post_feedforward_layernorm_1}"),
            **_norms("post_feedforward_layernorm_2"),
        }
    else:
        config["model_type"] = "gemma4_unified_text"
    tensors = _layers("{0,2,4,6}", _gemma4_attention(HEAD_DIM, KV_HEADS))
    tensors |= _layers("{1,3,5,7}", _gemma4_attention(32, 1, kv="k"))
    return Layout(config, TIED | GEMMA4_LAYERS | tensors | _layers(ALL, feed_forward))


def _lfm_mlp(module="feed_forward", inner=INNER):
    return _mlp(module, inner, "{w1,w3}", "w2")


def _lfm(taps, attention):
    """All but the feed-forward networks."""
    conv = {
        "conv.in_proj.weight": (3 * HIDDEN, HIDDEN),
        "conv.conv.weight": (HIDDEN, 1, taps),
        "conv.out_proj.weight": (HIDDEN, HIDDEN),
    }
    tensors = EMBEDDING | _norms("model.embedding_norm") | _layers(ALL, _norms("{operator,ffn}_norm"))
    return tensors | _layers("{0,1,3,4,6,7}", conv) | _layers("{2,5}", attention)


def _lfm2(has_experts):
    config = SIZES | {"layer_types": [FULL if index in (2, 5) else "conv" for index in range(8)]}
    tensors = _lfm(3, _attention(output="out_proj") | {"self_attn.{q,k}_layernorm.weight": (HEAD_DIM,)})
    if not has_experts:
        config |= {"model_type": "lfm2", "block_auto_adjust_ff_dim": False}
        return Layout(config, tensors | _layers(ALL, _lfm_mlp()))
    config |= {"model_type": "lfm2_moe", "num_dense_layers": 2, "routed_scaling_factor": 1.5}
    config |= {"num_experts": EXPERTS, "num_experts_per_tok": 2, "moe_intermediate_size": EXPERT_INNER}
    experts = _lfm_mlp("feed_forward.experts.{0..3}", EXPERT_INNER) | {
        "feed_forward.gate.weight": (EXPERTS, HIDDEN),
        "feed_forward.expert_bias": (EXPERTS,),
    }
    return Layout(config, tensors | _layers("{0,1}", _lfm_mlp()) | _layers("{2..7}", experts))


def _lfm3():
    config = SIZES | {
        "model_type": "lfm3",
        "pad_token_id": 0,
        "layer_types": ["conv", "conv", FULL, "conv", "conv", SLIDING, "conv", "conv"],
        "sliding_window": 37,
    }
    attention = _attention() | {
        "self_attn.gate_proj.weight": (HEADS, HIDDEN),
        "self_attn.{q,k}_norm.weight": (HEAD_DIM,),
    }
    return Layout(config, _lfm(7, attention) | _layers(ALL, _lfm_mlp() | _norms("post_{operator,ffn}_norm")))


def _glm4_moe_lite():
    config = SIZES | {
        "model_type": "glm4_moe_lite",
        "q_lora_rank": 32,
        "kv_lora_rank": 40,
        "qk_nope_head_dim": 12,
        "qk_rope_head_dim": 8,
        "v_head_dim": 16,
        "n_routed_experts": EXPERTS,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": EXPERT_INNER,
    }
    attention = {
        "self_attn.q_a_proj.weight": (32, HIDDEN),
        "self_attn.q_a_layernorm.weight": (32,),
        "self_attn.q_b_proj.weight": (HEADS * (12 + 8), 32),
        "self_attn.kv_a_proj_with_mqa.weight": (40 + 8, HIDDEN),
        "self_attn.kv_a_layernorm.weight": (40,),
        "self_attn.kv_b_proj.weight": (HEADS * (12 + 16), 40),
        "self_attn.o_proj.weight": (HIDDEN, HEADS * 16),
    }
    experts = _mlp("mlp.{experts.{0..3},shared_experts}", EXPERT_INNER) | {
        "mlp.gate.weight": (EXPERTS, HIDDEN),
        "mlp.gate.e_score_correction_bias": (EXPERTS,),
    }
    tensors = _layers(ALL, TWO_NORMS | attention) | _layers(0, _mlp()) | _layers("{1..7}", experts)
    return Layout(config, TIED | HEAD | tensors)


def _gpt_oss(is_mxfp4):
    config = SIZES | {
        "model_type": "gpt_oss",
        "intermediate_size": EXPERT_INNER,
        "sliding_window": 37,
        "rope_parameters": YARN | {"truncate": False},
        "num_local_experts": EXPERTS,
        "num_experts_per_tok": 2,
        "swiglu_limit": 1.5,
    }
    layer = TWO_NORMS | _with_biases(_attention() | {"mlp.router.weight": (EXPERTS, HIDDEN)})
    layer["self_attn.sinks"] = (HEADS,)
    for name, outputs, inputs in (("gate_up", 2 * EXPERT_INNER, HIDDEN), ("down", HIDDEN, EXPERT_INNER)):
        stack = f"mlp.experts.{name}_proj"
        layer[f"{stack}_bias"] = (EXPERTS, outputs)
        if is_mxfp4:
            layer[f"{stack}_blocks"] = (EXPERTS, outputs, inputs // 32, 16)
            layer[f"{stack}_scales"] = (EXPERTS, outputs, inputs // 32)
        else:
            layer[stack] = (EXPERTS, inputs, outputs)
    if is_mxfp4:
        config["quantization_config"] = {"quant_method": "mxfp4"}
    return Layout(config, TIED | HEAD | _layers(ALL, layer))


def _ministral3():
    rotary = YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}
    config = SIZES | {"model_type": "ministral3", "rope_parameters": rotary}
    return Layout(config, TIED | HEAD | _layers(ALL, TWO_NORMS | _attention() | _mlp()))


def _muse_glimmer():
    config = SIZES | {"model_type": "muse_glimmer_text", "sliding_window": 37, "final_logit_softcapping": 5.0}
    attention = _attention() | {"self_attn.gate_proj.weight": (HEADS * HEAD_DIM, HIDDEN)}
    return Layout(config, TIED | HEAD | _layers(ALL, FOUR_NORMS | attention | _mlp()))


def _mamba2(module, groups):
    """Eight heads of 24, with states of 20."""
    channels = 192 + 2 * groups * 20
    return {
        f"{module}.in_proj.weight": (192 + channels + 8, HIDDEN),
        f"{module}.conv1d.weight": (channels, 1, 4),
        f"{module}.conv1d.bias": (channels,),
        f"{module}.{{A_log,D,dt_bias}}": (8,),
        f"{module}.norm.weight": (192,),
        f"{module}.out_proj.weight": (HIDDEN, 192),
    }


def _nemotron_h(latent=None):
    config = SIZES | {
        "model_type": "nemotron_h",
        "hybrid_override_pattern": "M-M*EM*E",
        "mamba_num_heads": 8,
        "mamba_head_dim": 24,
        "n_groups": 2,
        "ssm_state_size": 20,
        "n_routed_experts": EXPERTS,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": EXPERT_INNER,
        "moe_shared_expert_intermediate_size": INNER,
        "moe_latent_size": latent,
        "routed_scaling_factor": 1.5,
    }
    experts = {
        "mixer.gate.weight": (EXPERTS, HIDDEN),
        "mixer.gate.e_score_correction_bias": (EXPERTS,),
        **_mlp("mixer.experts.{0..3}", EXPERT_INNER, "up_proj", hidden=latent or HIDDEN),
        **_mlp("mixer.shared_experts", ups="up_proj"),
        **(_mlp("mixer", latent, "fc1_latent_proj", "fc2_latent_proj") if latent else {}),
    }
    tensors = {
        "model.embeddings.weight": (tiny.TOKENS, HIDDEN),
        **_norms("model.norm_f"),
        **_layers(ALL, _norms("norm")),
        **_layers("{0,2,5}", _mamba2("mixer", groups=2)),
        **_layers(1, _mlp("mixer", ups="up_proj")),
        **_layers("{3,6}", _attention("mixer")),
        **_layers("{4,7}", experts),
    }
    return Layout(config, HEAD | _under("backbone.", tensors))


GRANITE = SIZES | {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.15,
    "residual_multiplier": 0.7,
    "logits_scaling": 1.5,
    "tie_word_embeddings": True,
}
GRANITE_MOE = GRANITE | {"intermediate_size": EXPERT_INNER, "num_local_experts": EXPERTS}
GRANITE_EXPERTS = {
    "block_sparse_moe.router.layer.weight": (EXPERTS, HIDDEN),
    "block_sparse_moe.input_linear.weight": (EXPERTS, 2 * EXPERT_INNER, HIDDEN),
    "block_sparse_moe.output_linear.weight": (EXPERTS, HIDDEN, EXPERT_INNER),
}


def _granite(has_experts):
    config = (
        GRANITE_MOE | {"model_type": "granitemoe"} if has_experts else GRANITE | {"model_type": "granite"}
    )
    feed_forward = GRANITE_EXPERTS if has_experts else _mlp()
    return Layout(config, TIED | _layers(ALL, TWO_NORMS | _attention() | feed_forward))


def _granite_hybrid(has_experts):
    config = GRANITE_MOE | {
        "model_type": "granitemoehybrid",
        "layer_types": ["attention" if index in (2, 5) else "mamba" for index in range(8)],
        "position_embedding_type": "nope" if has_experts else "rope",
        "num_local_experts": EXPERTS if has_experts else 0,
        "shared_intermediate_size": INNER,
        "mamba_n_heads": 8,
        "mamba_d_head": 24,
        "mamba_d_state": 20,
    }
    feed_forward = {
        "shared_mlp.input_linear.weight": (2 * INNER, HIDDEN),
        "shared_mlp.output_linear.weight": (HIDDEN, INNER),
        **(GRANITE_EXPERTS if has_experts else {}),
    }
    mixers = _layers("{0,1,3,4,6,7}", _mamba2("mamba", groups=1)) | _layers("{2,5}", _attention())
    return Layout(config, TIED | mixers | _layers(ALL, TWO_NORMS | feed_forward))


LAYOUTS = {
    "qwen3_5": _multimodal("qwen3_5", _qwen("qwen3_5_text")),
    "qwen3_5_moe": _multimodal(
        "qwen3_5_moe", _qwen("qwen3_5_moe_text", experts=_stacked_experts("mlp.experts"))
    ),
    "qwen3_next": _qwen("qwen3_next", joined=True, experts=_mlp("mlp.experts.{0..3}", EXPERT_INNER)),
    "gemma4": _multimodal("gemma4", _gemma4_small()),
    "gemma4 with experts": _multimodal("gemma4", _gemma4_large(has_experts=True)),
    "gemma4_unified": _multimodal("gemma4_unified", _gemma4_large(has_experts=False)),
    "lfm2": _lfm2(has_experts=False),
    "lfm2_moe": _lfm2(has_experts=True),
    "lfm3": _lfm3(),
    "glm4_moe_lite": _glm4_moe_lite(),
    "gpt_oss": _gpt_oss(is_mxfp4=False),
    "gpt_oss mxfp4": _gpt_oss(is_mxfp4=True),
    "mistral3": _multimodal("mistral3", _ministral3()),
    "muse_glimmer": _multimodal("muse_glimmer", _muse_glimmer()),
    "nemotron_h": _nemotron_h(),
    "nemotron_h with latent experts": _nemotron_h(latent=64),
    "granite": _granite(has_experts=False),
    "granitemoe": _granite(has_experts=True),
    "granitemoehybrid": _granite_hybrid(has_experts=True),
    "granitemoehybrid without experts": _granite_hybrid(has_experts=False),
}
