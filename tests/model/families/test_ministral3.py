"""Ministral 3, and the text models inside `mistral3`."""

import pytest

from benchmarks import accuracy
from elinvar import SetupError
from tests.support import families
from tests.support.converter import TOKENS
from tests.support.layouts import check_layout

DEVSTRAL_SMALL_2 = {
    "model_type": "ministral3",
    "head_dim": 128,
    "hidden_act": "silu",
    "hidden_size": 5120,
    "intermediate_size": 32768,
    "max_position_embeddings": 262144,
    "num_attention_heads": 32,
    "num_hidden_layers": 40,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "factor": 48.0,
        "llama_4_scaling_beta": 0.1,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "original_max_position_embeddings": 8192,
        "rope_theta": 1e8,
        "rope_type": "yarn",
        "type": "yarn",
    },
    "sliding_window": None,
    "vocab_size": 131072,
}
TENSORS = {
    "language_model.{model.embed_tokens,lm_head}.weight": (131072, 5120),
    "language_model.model.norm.weight": (5120,),
    "language_model.model.layers.{0..39}.{input,post_attention}_layernorm.weight": (5120,),
    "language_model.model.layers.{0..39}.self_attn.q_proj.weight": (4096, 5120),
    "language_model.model.layers.{0..39}.self_attn.{k,v}_proj.weight": (1024, 5120),
    "language_model.model.layers.{0..39}.self_attn.o_proj.weight": (5120, 4096),
    "language_model.model.layers.{0..39}.mlp.{gate,up}_proj.weight": (32768, 5120),
    "language_model.model.layers.{0..39}.mlp.down_proj.weight": (5120, 32768),
    "multi_modal_projector.patch_merger.merging_layer.weight": (1024, 4096),
    "vision_tower.transformer.layers.{0..23}.attention.{q,k,v,o}_proj.weight": (1024, 1024),
}


def wrapped(**changes):
    return {"model_type": "mistral3", "text_config": DEVSTRAL_SMALL_2 | changes}


def test_the_layout_of_devstral_small_2():
    attention = check_layout(wrapped(), TENSORS).layers[0][0].mixer
    assert (attention.position_scale.beta, attention.position_scale.period) == (0.1, 8192)
    assert (attention.rotary.scale, attention.window) == (1, 0)


def test_a_head_that_only_the_text_model_ties_is_tied():
    tensors = {
        name.replace("{model.embed_tokens,lm_head}", "model.embed_tokens"): shape
        for name, shape in TENSORS.items()
    }
    assert check_layout(wrapped(tie_word_embeddings=True), tensors).lm_head.tied


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (wrapped() | {"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        (wrapped(model_type="mistral4"), "model_type 'mistral4'.*ministral3"),
        (wrapped(is_causal=False), "is_causal"),
        (wrapped(sliding_window=9, layer_types=["full_attention"] * 40), "layer_types"),
        (wrapped(rope_parameters={"llama_4_scaling_beta": 0.1}), "original_max_position_embeddings"),
    ],
)
def test_what_would_change_the_result_is_refused_by_name(config, message):
    with pytest.raises(SetupError, match=message):
        check_layout(config, TENSORS)


def test_mistral_small_3_inside_the_wrapper(tmp_path):
    rotary = {"rope_type": "default", "rope_theta": 1e9}
    changes = {"model_type": "mistral", "rope_parameters": rotary, "sliding_window": None}
    folder = families.write_family(tmp_path / "folder", "mistral3", **changes)
    found = accuracy.elinvar_logits(str(folder), TOKENS)[0]
    assert (
        accuracy.compare(accuracy.reference_logits(str(folder), TOKENS), found, TOKENS).logprob_error <= 0.005
    )
