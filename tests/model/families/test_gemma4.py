"""Gemma 4: real layouts, its other settings, and the weights that shared layers leave unused."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from benchmarks import accuracy
from elinvar import LLM, SetupError
from tests.support import families, tiny
from tests.support.configs.gemma4 import FULL, SLIDING, SMALL
from tests.support.converter import TOKENS, assert_gguf_matches
from tests.support.layouts import check_layout
from tests.support.shards import sharded_logits

ROOT = "model.language_model"
COMMON = {
    "attention_bias": False,
    "enable_moe_block": False,
    "final_logit_softcapping": 30.0,
    "global_head_dim": 512,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "moe_intermediate_size": None,
    "num_experts": None,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {
        FULL: {"partial_rotary_factor": 0.25, "rope_theta": 1000000.0, "rope_type": "proportional"},
        SLIDING: {"rope_theta": 10000.0, "rope_type": "default"},
    },
    "top_k_experts": None,
    "use_double_wide_mlp": False,
    "vocab_size": 262144,
    "vocab_size_per_layer_input": 262144,
}
EDGE = COMMON | {
    "attention_k_eq_v": False,
    "hidden_size_per_layer_input": 256,
    "max_position_embeddings": 131072,
    "num_global_key_value_heads": None,
    "sliding_window": 512,
    "use_bidirectional_attention": None,
}
LARGE = COMMON | {
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "max_position_embeddings": 262144,
    "num_kv_shared_layers": 0,
    "sliding_window": 1024,
    "use_bidirectional_attention": "vision",
}
EXPERTS = {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
BESIDE = {
    "model.vision_tower.patch_embedder.input_proj.weight": (1152, 768),
    "model.vision_embedder.patch_dense.weight": (3840, 6912),
    "model.audio_tower.output_proj.weight": (1536, 1024),
    "model.embed_{vision,audio}.embedding_projection.weight": (1536, 1536),
}


def sizes(layers, period, hidden, intermediate, heads, kv_heads):
    return {
        "num_hidden_layers": layers,
        "layer_types": ([SLIDING] * (period - 1) + [FULL]) * (layers // period),
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
    }


E2B = EDGE | sizes(35, 5, 1536, 6144, 8, 1) | {"num_kv_shared_layers": 20, "use_double_wide_mlp": True}
E4B = EDGE | sizes(42, 6, 2560, 10240, 8, 2) | {"num_kv_shared_layers": 18}
UNIFIED_12B = LARGE | sizes(48, 6, 3840, 15360, 16, 8) | {"num_global_key_value_heads": 1}
MOE_26B = LARGE | sizes(30, 6, 2816, 2112, 16, 8) | {"num_global_key_value_heads": 2} | EXPERTS
DENSE_31B = LARGE | sizes(60, 6, 5376, 21504, 32, 16) | {"num_global_key_value_heads": 4}


def real_layer(text, index):
    """The published files have key and value weights in the layers that read another's, too."""
    hidden = text["hidden_size"]
    is_full = text["layer_types"][index] == FULL
    head_dim = 512 if is_full else 256
    queries = text["num_attention_heads"] * head_dim
    is_wide = text["use_double_wide_mlp"] and index >= len(text["layer_types"]) - text["num_kv_shared_layers"]
    intermediate = text["intermediate_size"] * (2 if is_wide else 1)
    tensors = {
        "{input,post_attention,pre_feedforward,post_feedforward}_layernorm.weight": (hidden,),
        "layer_scalar": (1,),
        "self_attn.q_proj.weight": (queries, hidden),
        "self_attn.o_proj.weight": (hidden, queries),
        "self_attn.{q,k}_norm.weight": (head_dim,),
        "mlp.{gate,up}_proj.weight": (intermediate, hidden),
        "mlp.down_proj.weight": (hidden, intermediate),
    }
    if is_full and text["attention_k_eq_v"]:
        tensors["self_attn.k_proj.weight"] = (text["num_global_key_value_heads"] * head_dim, hidden)
    else:
        tensors["self_attn.{k,v}_proj.weight"] = (text["num_key_value_heads"] * head_dim, hidden)
    if text["hidden_size_per_layer_input"]:
        tensors["per_layer_input_gate.weight"] = (256, hidden)
        tensors["per_layer_projection.weight"] = (hidden, 256)
        tensors["post_per_layer_input_norm.weight"] = (hidden,)
    if text["enable_moe_block"]:
        tensors |= {
            "experts.gate_up_proj": (128, 1408, hidden),
            "experts.down_proj": (128, hidden, 704),
            "router.proj.weight": (128, hidden),
            "router.scale": (hidden,),
            "router.per_expert_scale": (128,),
            "pre_feedforward_layernorm_2.weight": (hidden,),
            "post_feedforward_layernorm_{1,2}.weight": (hidden,),
        }
    return {f"{ROOT}.layers.{index}.{name}": shape for name, shape in tensors.items()}


def real_tensors(text):
    hidden = text["hidden_size"]
    layers = text["num_hidden_layers"]
    tensors = BESIDE | {f"{ROOT}.embed_tokens.weight": (262144, hidden), f"{ROOT}.norm.weight": (hidden,)}
    if text["hidden_size_per_layer_input"]:
        tensors[f"{ROOT}.embed_tokens_per_layer.weight"] = (262144, layers * 256)
        tensors[f"{ROOT}.per_layer_model_projection.weight"] = (layers * 256, hidden)
        tensors[f"{ROOT}.per_layer_projection_norm.weight"] = (256,)
    for index in range(layers):
        tensors |= real_layer(text, index)
    return tensors


def wrapped(text, model_type="gemma4"):
    return {"model_type": model_type, "text_config": text, "tie_word_embeddings": True}


def logits(model):
    return accuracy.elinvar_logits(str(model), TOKENS)[0]


@pytest.mark.parametrize(
    ("config", "billions"),
    [
        pytest.param(wrapped(E2B), 4.6, id="E2B"),
        pytest.param(wrapped(E4B), 7.5, id="E4B"),
        pytest.param(wrapped(UNIFIED_12B, "gemma4_unified"), 11.9, id="12B"),
        pytest.param(wrapped(MOE_26B), 25.2, id="26B-A4B"),
        pytest.param(wrapped(DENSE_31B), 30.7, id="31B"),
    ],
)
def test_a_real_layout(config, billions):
    decoder = check_layout(config, real_tensors(config["text_config"]))
    assert round((decoder.layer_parameters + decoder.table_parameters) / 1e9, 1) == billions
    assert np.count_nonzero(decoder.layers[-1][0].mixer.rotary.frequencies) == 64


def test_e2bs_last_20_layers_read_the_last_stored_keys_of_their_kind():
    decoder = check_layout(wrapped(E2B), real_tensors(E2B))
    assert [layer[0].mixer.kv_source for layer in decoder.layers] == [None] * 15 + [13, 13, 13, 13, 14] * 4


@pytest.mark.parametrize(
    ("text", "changes", "unused"),
    [
        (E2B, {"hidden_size_per_layer_input": 0}, "embed_tokens_per_layer"),
        (E4B, {"attention_k_eq_v": True}, "layers.11.self_attn.v_proj"),
        (MOE_26B, {"enable_moe_block": False}, "layers.0.experts.down_proj"),
    ],
)
def test_a_config_that_leaves_tensors_unused_is_refused_by_name(text, changes, unused):
    with pytest.raises(SetupError, match=f"no use for.*{unused}"):
        check_layout(wrapped(text | changes), real_tensors(text))


ROTARIES = {
    SLIDING: {"rope_type": "linear", "rope_theta": 300.0, "factor": 2.0},
    FULL: {"rope_type": "proportional", "rope_theta": 50.0, "partial_rotary_factor": 0.6, "factor": 3.0},
}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        # So large an epsilon shows whether each norm has it, and in the right place.
        ("gemma4", {"rms_norm_eps": 0.3, "rope_parameters": ROTARIES, "attention_bias": True}),
        ("gemma4_text", {"rms_norm_eps": 0.3, "hidden_activation": "silu", "tie_word_embeddings": False}),
        ("gemma4_text", SMALL | {"num_key_value_heads": 3, "num_kv_shared_layers": 3}),
        ("gemma4_unified", {"use_bidirectional_attention": "vision", "final_logit_softcapping": None}),
    ],
)
def test_other_settings(tmp_path, family, changes):
    model = families.write_family(tmp_path, family, **changes)
    expected = accuracy.reference_logits(str(model), TOKENS)
    assert accuracy.compare(expected, logits(model), TOKENS).logprob_error <= 0.005


def test_a_config_with_the_first_releases_names(tmp_path):
    expected = logits(families.write_family(tmp_path, "gemma4_text"))
    assert "per_layer_config" in json.loads((tmp_path / "config.json").read_text())
    config = families.CONFIGS["gemma4_text"] | {"model_type": "gemma4_text"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert np.array_equal(logits(tmp_path), expected)


@pytest.mark.slow
def test_the_key_weights_of_layers_that_read_anothers_change_nothing(tmp_path):
    folder = families.write_family(tmp_path / "folder", "gemma4")
    expected = logits(folder)
    tensors = load_file(folder / "model.safetensors")
    for source, reader in ((0, 4), (1, 5)):
        for module in ("k_proj", "v_proj", "k_norm"):
            name = f"{ROOT}.layers.{{}}.self_attn.{module}.weight"
            tensors[name.format(reader)] = tensors[name.format(source)].copy()
    save_file(tensors, folder / "model.safetensors")
    assert np.array_equal(logits(folder), expected)
    assert_gguf_matches(folder, tmp_path)


def test_layers_that_share_keys_stay_in_one_stage(tmp_path):
    model = families.write_family(tmp_path, "gemma4")
    assert sharded_logits(model, TOKENS, 3, 3) == sharded_logits(model, TOKENS)
    with pytest.raises(SetupError, match="at most 14: the layers from 13 on share keys"):
        check_layout(wrapped(E2B), real_tensors(E2B)).check_layout(ranks=1, stages=15)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_bidirectional_attention": "all"}, 'use_bidirectional_attention "all"'),
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping 50"),
        ({"hidden_activation": "relu"}, "hidden_activation 'relu'"),
        ({"num_kv_shared_layers": 1}, "num_kv_shared_layers.*without an earlier one"),
        ({"vocab_size_per_layer_input": 9}, "vocab_size_per_layer_input.*at least vocab_size"),
        ({"per_layer_config": {"1": {"sliding_window": 5}}}, "sliding_window in.*per_layer_config"),
        ({"per_layer_config": {"2": {"head_dim": 8}}}, "'2', which is no layer's index"),
        ({"rope_parameters": {FULL: {"rope_theta": 5.0}}}, "rope_theta.*missing"),
        ({"model_type": "gemma4_unified_text", "enable_moe_block": True}, "enable_moe_block true"),
    ],
)
def test_what_would_change_the_result_is_refused_by_name(tmp_path, changes, message):
    tiny.edit_json(tiny.write_model(tmp_path) / "config.json", **{"model_type": "gemma4_text"} | changes)
    with pytest.raises(SetupError, match=message):
        LLM(tmp_path)
