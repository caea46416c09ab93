"""The model's part of a fingerprint: a digest of its description and of its original weights.

A description is JSON whose keys are written out, so no name in the code can change it. Every
version is frozen, and tests/release/test_families.py pins it.
"""

import hashlib
import json
from collections.abc import Callable, Mapping
from typing import TypeAlias

from elinvar.model.decoder import Decoder
from elinvar.model.layers import LayerNorm, Mlp, Moe, RmsNorm, SelfAttention
from elinvar.model.layers.context import Description
from elinvar.model.pooler import Model

Describe: TypeAlias = Callable[[Decoder], Description]

# Version 1 leaves these settings out where they have these values, which are Llama's.
_V1_DEFAULTS: Description = {
    "qkv_bias": False,
    "activation": "silu",
    "gated_mlp": True,
    "mixture": None,
    "layer_norms": False,
    "gain_offset": 0.0,
    "post_norms": False,
    "head_norms": False,
    "windows": [],
    "attention_scales": [],
    "embedding_scale": 1.0,
    "score_cap": 0.0,
    "logit_cap": 0.0,
}


def model_digest(description: Description, tensor_digests: Mapping[str, str]) -> str:
    """Identifies a model, however its weights were split or stored."""
    text = json.dumps([description, tensor_digests], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def describe_v2(model: Model) -> Description:
    """Every part of every layer, as the part describes itself. New families use this."""
    return {"version": 2, "model": model.describe()}


def describe_v1(decoder: Decoder) -> Description:
    """One flat set of settings, for layers of attention and an MLP that differ in little else."""
    attentions = [mixer for mixer in decoder.mixers() if isinstance(mixer, SelfAttention)]
    attention = attentions[0]
    feed_forward = decoder.layers[0][1].mixer
    moe = feed_forward if isinstance(feed_forward, Moe) else None
    mlp = moe.expert if moe else feed_forward
    assert isinstance(mlp, Mlp)
    windows = [each.window for each in attentions]

    settings: Description = {
        "vocab_size": decoder.vocab_size,
        "hidden_size": decoder.hidden_size,
        "intermediate_size": mlp.intermediate_size,
        "layers": len(decoder.layers),
        "heads": attention.heads,
        "kv_heads": attention.kv_heads,
        "head_dim": attention.head_dim,
        "max_positions": decoder.max_positions,
        "norm_epsilon": decoder.norm.epsilon,
        "rotary": attention.rotary and attention.rotary.describe(),
        "tied_head": decoder.lm_head.tied,
        "attention_bias": attention.output_bias,
        "mlp_bias": mlp.bias,
    }
    optional: Description = {
        "qkv_bias": attention.qkv_bias and not attention.output_bias,
        "activation": mlp.activation,
        "gated_mlp": mlp.gated,
        "mixture": moe and describe_mixture_v1(moe, list(range(len(decoder.layers)))),
        "layer_norms": isinstance(decoder.norm, LayerNorm),
        "gain_offset": decoder.norm.offset if isinstance(decoder.norm, RmsNorm) else 0.0,
        "post_norms": decoder.layers[0][0].post_norm is not None,
        "head_norms": attention.qk_norms is not None,
        "windows": windows if any(windows) else [],
        "attention_scales": [each.scale for each in attentions if each.scale is not None],
        "embedding_scale": decoder.embedding.scale,
        "score_cap": attention.soft_cap,
        "logit_cap": decoder.lm_head.soft_cap,
    }
    settings |= {key: value for key, value in optional.items() if value != _V1_DEFAULTS[key]}
    return settings | dict(decoder.v1_settings)


def describe_mixture_v1(moe: Moe, layers: list[int]) -> Description:
    return {
        "experts": moe.experts,
        "chosen": moe.top_k,
        "size": moe.expert.intermediate_size,
        "normalized": moe.normalized,
        "layers": layers,
    }
