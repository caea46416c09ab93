"""GLM-4.7-Flash: its real layout, its other settings, and its prediction layer."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from benchmarks import accuracy
from elinvar import LLM, SetupError
from tests.support import families, tiny
from tests.support.converter import TOKENS, assert_gguf_matches, to_gguf
from tests.support.layouts import check_layout
from tests.support.shards import sharded_logits

FAMILY = "glm4_moe_lite"
FLASH = {
    "model_type": FAMILY,
    "vocab_size": 154880,
    "hidden_size": 2048,
    "intermediate_size": 10240,
    "max_position_embeddings": 202752,
    "num_hidden_layers": 47,
    "num_nextn_predict_layers": 1,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "num_attention_heads": 20,
    "num_key_value_heads": 20,
    "q_lora_rank": 768,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 192,
    "qk_rope_head_dim": 64,
    "v_head_dim": 256,
    "partial_rotary_factor": 1.0,
    "rope_scaling": None,
    "rope_theta": 1000000,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 1536,
    "n_routed_experts": 64,
    "n_shared_experts": 1,
    "num_experts_per_tok": 4,
    "n_group": 1,
    "topk_group": 1,
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.8,
}
ATTENTION = {
    "q_a_proj": (768, 2048),
    "q_a_layernorm": (768,),
    "q_b_proj": (5120, 768),
    "kv_a_proj_with_mqa": (576, 2048),
    "kv_a_layernorm": (512,),
    "kv_b_proj": (8960, 512),
    "o_proj": (2048, 5120),
}
TENSORS = {
    "{lm_head,model.embed_tokens}.weight": (154880, 2048),
    "model.norm.weight": (2048,),
    "model.layers.{0..47}.{input,post_attention}_layernorm.weight": (2048,),
    **{f"model.layers.{{0..47}}.self_attn.{name}.weight": shape for name, shape in ATTENTION.items()},
    "model.layers.0.mlp.{gate,up}_proj.weight": (10240, 2048),
    "model.layers.0.mlp.down_proj.weight": (2048, 10240),
    "model.layers.{1..47}.mlp.experts.{0..63}.{gate,up}_proj.weight": (1536, 2048),
    "model.layers.{1..47}.mlp.experts.{0..63}.down_proj.weight": (2048, 1536),
    "model.layers.{1..47}.mlp.shared_experts.{gate,up}_proj.weight": (1536, 2048),
    "model.layers.{1..47}.mlp.shared_experts.down_proj.weight": (2048, 1536),
    "model.layers.{1..47}.mlp.gate.weight": (64, 2048),
    "model.layers.{1..47}.mlp.gate.e_score_correction_bias": (64,),
    "model.layers.47.eh_proj.weight": (2048, 4096),
    "model.layers.47.{embed_tokens,shared_head.head}.weight": (154880, 2048),
    "model.layers.47.{enorm,hnorm,shared_head.norm}.weight": (2048,),
}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 64}


def error(folder, model=None):
    found = accuracy.elinvar_logits(str(model or folder), TOKENS)[0]
    return accuracy.compare(accuracy.reference_logits(str(folder), TOKENS), found, TOKENS)


@pytest.mark.slow
def test_the_real_layout_caches_576_values_for_a_token_in_a_layer():
    decoder = check_layout(FLASH, TENSORS)
    assert round((decoder.layer_parameters + decoder.table_parameters) / 1e9, 1) == 29.9
    (cache,) = decoder.caches
    assert (cache.kv_heads, cache.head_dim, cache.latent_dim) == (1, 576, 512)


@pytest.mark.parametrize(
    "changes",
    [
        {"rms_norm_eps": 0.3, "attention_bias": True, "rope_interleave": False, "n_shared_experts": 2},
        {"q_lora_rank": None, "mlp_layer_types": ["sparse", "dense", "sparse"], "tie_word_embeddings": True},
        {"n_group": 3, "topk_group": 2, "norm_topk_prob": False, "routed_scaling_factor": 0.7},
        {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 1.3}},
    ],
)
def test_other_settings(tmp_path, changes):
    assert error(families.write_family(tmp_path, FAMILY, **changes)).logprob_error <= 0.005


def test_ranks_may_get_unequal_numbers_of_heads(tmp_path):
    model = families.write_family(tmp_path, FAMILY, q_lora_rank=None)
    recipe = {"quantization": "int4", "kv_cache_dtype": "int8"}
    assert sharded_logits(model, TOKENS, 3, **recipe) == sharded_logits(model, TOKENS, **recipe)


def test_a_gguf_file_with_a_prediction_layer_and_quantized_heads(tmp_path):
    sizes = {"kv_lora_rank": 64, "qk_nope_head_dim": 32, "num_nextn_predict_layers": 1}
    folder = families.write_family(tmp_path / "folder", FAMILY, **sizes)
    tensors = load_file(folder / "model.safetensors")
    last = {name: tensor for name, tensor in tensors.items() if ".layers.2." in name}
    tensors |= {name.replace(".layers.2.", ".layers.3."): tensor for name, tensor in last.items()}
    tensors["model.layers.3.eh_proj.weight"] = np.ones((96, 192), np.float32)
    save_file(tensors, folder / "model.safetensors")
    assert_gguf_matches(folder, tmp_path)
    assert error(folder, to_gguf(folder, tmp_path / "q8_0.gguf", "q8_0")).mean_kl <= 0.02
    tiny.edit_json(folder / "config.json", num_nextn_predict_layers=0)
    with pytest.raises(SetupError, match=r"no use for: 'model\.layers\.3\.eh_proj"):
        LLM(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"scoring_func": "softmax"}, 'scoring_func "softmax"'),
        ({"topk_method": "greedy"}, 'topk_method "greedy"'),
        ({"moe_layer_freq": 2}, "moe_layer_freq 2"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor 0.5"),
        ({"mlp_layer_types": ["dense"]}, "1 entries, for 2 layers"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
    ],
)
def test_what_would_change_the_result_is_refused_by_name(tmp_path, changes, message):
    tiny.edit_json(tiny.write_model(tmp_path) / "config.json", model_type=FAMILY, **changes)
    with pytest.raises(SetupError, match=message):
        LLM(tmp_path)
