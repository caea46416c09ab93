"""LFM2 and LFM3: real layouts, and the settings of older configs."""

import json

import numpy as np
import pytest

from benchmarks import accuracy
from elinvar import LLM, SetupError
from tests.support import families, tiny
from tests.support.converter import TOKENS
from tests.support.layouts import check_layout

COMMON = {
    "vocab_size": 65536,
    "max_position_embeddings": 128000,
    "norm_eps": 1e-5,
    "conv_bias": False,
    "conv_L_cache": 3,
    "num_key_value_heads": 8,
    "rope_theta": 1000000.0,
}
LFM2_350M = COMMON | {
    "model_type": "lfm2",
    "hidden_size": 1024,
    "num_hidden_layers": 16,
    "num_attention_heads": 16,
    "full_attn_idxs": [2, 5, 8, 10, 12, 14],
    "block_dim": 1024,
    "block_ff_dim": 6656,
}
LFM3_ROTARIES = {
    "full_attention": {"rope_type": "default", "rope_theta": 1000000.0, "partial_rotary_factor": 0.5},
    "sliding_attention": {"rope_type": "default", "rope_theta": 10000},
}


def indices(layers):
    return "{" + ",".join(map(str, layers)) + "}"


def real_tensors(config, attending, attention, root="model"):
    """All but the feed-forward networks."""
    hidden = config["hidden_size"]
    layers = range(config["num_hidden_layers"])
    conv = f"{root}.layers.{indices(set(layers) - set(attending))}.conv"
    self_attn = f"{root}.layers.{indices(attending)}.self_attn"
    return {
        f"{root}.embed_tokens.weight": (config["vocab_size"], hidden),
        f"{root}.embedding_norm.weight": (hidden,),
        f"{root}.layers.{indices(layers)}.{{operator,ffn}}_norm.weight": (hidden,),
        f"{conv}.in_proj.weight": (3 * hidden, hidden),
        f"{conv}.conv.weight": (hidden, 1, config["conv_L_cache"]),
        f"{conv}.out_proj.weight": (hidden, hidden),
        **{f"{self_attn}.{name}.weight": shape for name, shape in attention.items()},
    }


def lfm2_attention(hidden):
    return {"{q,out}_proj": (hidden, hidden), "{k,v}_proj": (512, hidden), "{q,k}_layernorm": (64,)}


def mlp(module, hidden, intermediate):
    return {
        f"{module}.{{w1,w3}}.weight": (intermediate, hidden),
        f"{module}.w2.weight": (hidden, intermediate),
    }


def logits(model):
    return accuracy.elinvar_logits(str(model), TOKENS)[0]


def billions(decoder):
    return round((decoder.layer_parameters + decoder.table_parameters) / 1e9, 2)


@pytest.mark.parametrize("root", ["model", "model.language_model"])
def test_the_layout_of_lfm2_350m_alone_and_with_vision(root):
    config = LFM2_350M
    tensors = real_tensors(config, config["full_attn_idxs"], lfm2_attention(1024), root)
    tensors |= mlp(f"{root}.layers.{{0..15}}.feed_forward", 1024, 4608)
    if root != "model":
        config = {"model_type": "lfm2_vl", "text_config": config}
        tensors["model.vision_tower.vision_model.post_layernorm.weight"] = (768,)
        tensors["model.multi_modal_projector.linear_1.weight"] = (2560, 3072)
    assert billions(check_layout(config, tensors)) == 0.35


def test_the_layout_of_lfm2_8b_a1b():
    attending = [2, 6, 10, 14, 18, 21]
    config = COMMON | {
        "model_type": "lfm2_moe",
        "hidden_size": 2048,
        "intermediate_size": 7168,
        "moe_intermediate_size": 1792,
        "num_hidden_layers": 24,
        "num_attention_heads": 32,
        "num_dense_layers": 2,
        "num_experts": 32,
        "num_experts_per_tok": 4,
        "norm_topk_prob": True,
        "use_expert_bias": True,
        "routed_scaling_factor": 1.0,
        "layer_types": ["full_attention" if index in attending else "conv" for index in range(24)],
    }
    tensors = real_tensors(config, attending, lfm2_attention(2048))
    tensors |= mlp("model.layers.{0,1}.feed_forward", 2048, 7168)
    tensors |= mlp("model.layers.{2..23}.feed_forward.experts.{0..31}", 2048, 1792)
    tensors["model.layers.{2..23}.feed_forward.gate.weight"] = (32, 2048)
    tensors["model.layers.{2..23}.feed_forward.expert_bias"] = (32,)
    assert billions(check_layout(config, tensors)) == 8.34


def test_the_layout_of_lfm3_1_7b():
    period = ["sliding_attention", "conv", "full_attention", "conv"]
    config = {
        "model_type": "lfm3",
        "vocab_size": 128000,
        "hidden_size": 2048,
        "intermediate_size": 7680,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "conv_L_cache": 7,
        "layer_types": ["conv", *(period * 6)[1:]],
        "max_position_embeddings": 262144,
        "rope_parameters": LFM3_ROTARIES,
        "sliding_window": 256,
        "use_sandwich_norm": True,
    }
    attention = {
        "{q,o}_proj": (2048, 2048),
        "{k,v}_proj": (512, 2048),
        "gate_proj": (16, 2048),
        "{q,k}_norm": (128,),
    }
    tensors = real_tensors(config, range(2, 24, 2), attention)
    tensors |= mlp("model.layers.{0..23}.feed_forward", 2048, 7680)
    tensors["model.layers.{0..23}.post_{operator,ffn}_norm.weight"] = (2048,)
    decoder = check_layout(config, tensors)
    assert billions(decoder) == 1.73
    assert decoder.layers == check_layout({"model_type": "lfm3"}, tensors).layers


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("lfm2", {"block_auto_adjust_ff_dim": False, "conv_L_cache": 5, "tie_word_embeddings": False}),
        ("lfm2_moe", {"use_expert_bias": False, "norm_topk_prob": False, "num_dense_layers": 0}),
        ("lfm3", {"attention_bias": True, "conv_bias": True, "layer_types": None, "num_hidden_layers": 5}),
    ],
)
def test_other_settings(tmp_path, family, changes):
    model = families.write_family(tmp_path, family, **changes)
    expected = accuracy.reference_logits(str(model), TOKENS)
    assert accuracy.compare(expected, logits(model), TOKENS).logprob_error <= 0.005


def test_a_config_with_the_first_releases_names(tmp_path):
    expected = logits(families.write_family(tmp_path, "lfm2", tie_word_embeddings=False))
    config = families.CONFIGS["lfm2"] | {"model_type": "lfm2", "tie_embedding": False, "full_attn_idxs": [1]}
    config["block_ff_dim"] = config.pop("intermediate_size")
    del config["layer_types"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert np.array_equal(logits(tmp_path), expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "lfm2", "block_use_swiglu": False}, "block_use_swiglu false"),
        ({"model_type": "lfm2", "is_causal": False}, "is_causal false"),
        ({"model_type": "lfm2", "layer_types": ["conv", "sliding_attention"]}, "'sliding_attention'"),
        ({"model_type": "lfm2", "full_attn_idxs": [2]}, "full_attn_idxs.*2 layers"),
        ({"model_type": "lfm2_moe", "layer_types": ["conv"]}, "1 entries, for 2 layers"),
        ({"model_type": "lfm3", "rope_parameters": {"rope_theta": 5.0}}, "no entry for full_attention"),
    ],
)
def test_what_would_change_the_result_is_refused_by_name(tmp_path, changes, message):
    tiny.edit_json(tiny.write_model(tmp_path) / "config.json", **changes)
    with pytest.raises(SetupError, match=message):
        LLM(tmp_path)
