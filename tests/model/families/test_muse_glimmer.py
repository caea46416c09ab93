"""Muse Glimmer's real layout, and its patterns of layers."""

import pytest

from benchmarks import accuracy
from elinvar import SetupError
from tests.support import families
from tests.support.converter import TOKENS
from tests.support.layouts import check_layout

TEXT_30B = {
    "model_type": "muse_glimmer_text",
    "attention_bias": False,
    "final_logit_softcapping": 20.0,
    "head_dim": 128,
    "hidden_activation": "silu",
    "hidden_size": 6656,
    "intermediate_size": 19968,
    "layer_rope_theta": [500000.0, 500000.0, 500000.0, 0] * 13,
    "layer_types": (["sliding_attention"] * 3 + ["full_attention"]) * 13,
    "max_position_embeddings": 131072,
    "num_attention_heads": 32,
    "num_hidden_layers": 52,
    "num_key_value_heads": 2,
    "output_multiplier": 0.19611613513818404,
    "post_norm_eps": 1e-8,
    "qk_scale_factor": 3.87,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {"rope_theta": 500000.0, "rope_type": "default"},
    "sliding_window": 2048,
    "tie_word_embeddings": False,
    "vocab_size": 202048,
}
_LAYER = {
    "{input,post_attention,pre_feedforward,post_feedforward}_layernorm.weight": (6656,),
    "self_attn.{q,gate}_proj.weight": (4096, 6656),
    "self_attn.{k,v}_proj.weight": (256, 6656),
    "self_attn.o_proj.weight": (6656, 4096),
    "mlp.{gate,up}_proj.weight": (19968, 6656),
    "mlp.down_proj.weight": (6656, 19968),
}
TENSORS = {"model.language_model.layers.{0..51}." + name: shape for name, shape in _LAYER.items()} | {
    "{model.language_model.embed_tokens,lm_head}.weight": (202048, 6656),
    "model.language_model.norm.weight": (6656,),
    "model.vision_tower.layers.{0..49}.attn.{q,k,v}_proj.weight": (1536, 1536),
    "model.vision_adapter.fc1.weight": (4096, 6144),
    "model.vision_projection.weight": (6656, 4096),
}


def layout(text):
    return check_layout({"model_type": "muse_glimmer", "text_config": text}, TENSORS)


def test_the_layout_of_muse_glimmer_30b():
    decoder = layout(TEXT_30B)
    attentions = [layer[0].mixer for layer in decoder.layers[-4:]]
    assert [(each.window, bool(each.rotary)) for each in attentions] == [(2048, True)] * 3 + [(0, False)]
    assert layout({"rope_theta": 500000.0}).describe() == decoder.describe()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layer_rope_theta": [10000.0] * 52}, "layer_rope_theta.*0 or 500000"),
        ({"layer_rope_theta": [0]}, "layer_rope_theta.*52 layers"),
        ({"hidden_activation": "relu"}, "hidden_activation 'relu'"),
    ],
)
def test_what_would_change_the_result_is_refused_by_name(changes, message):
    with pytest.raises(SetupError, match=message):
        layout(TEXT_30B | changes)


def test_biases_and_windows_that_do_not_go_with_the_rotary_embedding(tmp_path):
    changes = {"attention_bias": True, "layer_rope_theta": [500000.0, 0, 500000.0, 0, 0]}
    folder = str(families.write_family(tmp_path, "muse_glimmer", **changes))
    found = accuracy.elinvar_logits(folder, TOKENS)[0]
    assert accuracy.compare(accuracy.reference_logits(folder, TOKENS), found, TOKENS).logprob_error <= 0.005
