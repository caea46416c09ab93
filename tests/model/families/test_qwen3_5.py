"""Qwen3.5 and Qwen3-Next: real layouts, their other settings, and what GGUF does to their tensors."""

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from benchmarks import accuracy
from elinvar import LLM, SetupError
from elinvar.checkpoint import quantized
from elinvar.model.families import FAMILIES
from elinvar.model.layers.recurrent import decay_rates
from elinvar.model.settings import Settings
from tests.support import families, tiny
from tests.support.converter import TOKENS, assert_gguf_matches, to_gguf
from tests.support.layouts import check_layout
from tests.support.shards import sharded_logits

TEXT = {
    "attention_bias": False,
    "attn_output_gate": True,
    "full_attention_interval": 4,
    "head_dim": 256,
    "hidden_act": "silu",
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_value_head_dim": 128,
    "mamba_ssm_dtype": "float32",
    "max_position_embeddings": 262144,
    "mlp_only_layers": [],
    "mtp_num_hidden_layers": 1,
    "rms_norm_eps": 1e-6,
    "vocab_size": 248320,
    "rope_parameters": {
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
        "rope_type": "default",
        "rope_theta": 10000000,
        "partial_rotary_factor": 0.25,
    },
}
SHAPE = (
    "num_hidden_layers",
    "hidden_size",
    "num_attention_heads",
    "num_key_value_heads",
    "linear_num_value_heads",
)
BESIDE = {"model.visual.merger.norm.weight": (768,), "mtp.fc.weight": (1024, 2048)}


def real_tensors(root, config, joined=False):
    """All but the head and the feed-forward networks."""
    layers, hidden, heads, kv_heads, value_heads = map(config.get, SHAPE)
    values = value_heads * 128
    linear = "{" + ",".join(str(index) for index in range(layers) if index % 4 < 3) + "}"
    full = "{" + ",".join(map(str, range(3, layers, 4))) + "}"
    if joined:
        net = {
            "in_proj_qkvz.weight": (4096 + 2 * values, hidden),
            "in_proj_ba.weight": (2 * value_heads, hidden),
        }
    else:
        net = {
            "in_proj_qkv.weight": (4096 + values, hidden),
            "in_proj_z.weight": (values, hidden),
            "in_proj_{a,b}.weight": (value_heads, hidden),
        }
    net |= {
        "conv1d.weight": (4096 + values, 1, 4),
        "{A_log,dt_bias}": (value_heads,),
        "norm.weight": (128,),
        "out_proj.weight": (hidden, values),
    }
    attention = {
        "q_proj": (heads * 512, hidden),
        "{k,v}_proj": (kv_heads * 256, hidden),
        "o_proj": (hidden, heads * 256),
        "{q,k}_norm": (256,),
    }
    return {
        f"{root}.embed_tokens.weight": (config["vocab_size"], hidden),
        f"{root}.norm.weight": (hidden,),
        f"{root}.layers.{{0..{layers - 1}}}.{{input,post_attention}}_layernorm.weight": (hidden,),
        **{f"{root}.layers.{linear}.linear_attn.{name}": shape for name, shape in net.items()},
        **{f"{root}.layers.{full}.self_attn.{name}.weight": shape for name, shape in attention.items()},
    }


def beside_the_experts(mlp, experts):
    return {
        f"{mlp}.gate.weight": (experts, 2048),
        f"{mlp}.shared_expert.{{gate,up}}_proj.weight": (512, 2048),
        f"{mlp}.shared_expert.down_proj.weight": (2048, 512),
        f"{mlp}.shared_expert_gate.weight": (1, 2048),
    }


def error(folder, model=None):
    found = accuracy.elinvar_logits(str(model or folder), TOKENS)[0]
    return accuracy.compare(accuracy.reference_logits(str(folder), TOKENS), found, TOKENS)


@pytest.mark.parametrize(
    ("shape", "intermediate", "tied", "billions"),
    [
        pytest.param((24, 1024, 8, 2, 16), 3584, True, 0.75, id="Qwen3.5-0.8B"),
        pytest.param((64, 5120, 24, 4, 48), 17408, False, 26.89, id="Qwen3.8-27B"),
    ],
)
def test_a_real_dense_layout(shape, intermediate, tied, billions):
    layers, hidden = shape[:2]
    text = TEXT | dict(zip(SHAPE, shape, strict=True))
    text |= {"intermediate_size": intermediate, "output_gate_type": "swish"}
    mlp = f"model.language_model.layers.{{0..{layers - 1}}}.mlp"
    tensors = real_tensors("model.language_model", text) | BESIDE
    tensors[f"{mlp}.{{gate,up}}_proj.weight"] = (intermediate, hidden)
    tensors[f"{mlp}.down_proj.weight"] = (hidden, intermediate)
    if not tied:
        tensors["lm_head.weight"] = (248320, hidden)
    decoder = check_layout(
        {"model_type": "qwen3_5", "text_config": text, "tie_word_embeddings": tied}, tensors
    )
    assert round((decoder.layer_parameters + decoder.table_parameters) / 1e9, 2) == billions
    assert len(decoder.layers[3][0].mixer.rotary.frequencies) == 32


def test_the_layout_of_qwen3_5_35b_a3b_in_its_first_layers():
    text = TEXT | dict(zip(SHAPE, (4, 2048, 16, 2, 32), strict=True))
    text |= {"num_experts": 256, "num_experts_per_tok": 8}
    text |= {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
    mlp = "model.language_model.layers.{0..3}.mlp"
    tensors = real_tensors("model.language_model", text) | beside_the_experts(mlp, 256) | BESIDE
    tensors[f"{mlp}.experts.gate_up_proj"] = (256, 1024, 2048)
    tensors[f"{mlp}.experts.down_proj"] = (256, 2048, 512)
    tensors["lm_head.weight"] = (248320, 2048)
    config = {"model_type": "qwen3_5_moe", "text_config": text, "tie_word_embeddings": False}
    assert check_layout(config, tensors).layers[0][1].mixer.normalized


def test_the_layout_of_qwen3_next_80b_a3b_in_its_first_layers():
    config = dict(zip(SHAPE, (4, 2048, 16, 2, 32), strict=True)) | {
        "model_type": "qwen3_next",
        "vocab_size": 151936,
        "intermediate_size": 5120,
        "decoder_sparse_step": 1,
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "partial_rotary_factor": 0.25,
        "rope_scaling": None,
        "rope_theta": 10000000,
        "use_sliding_window": False,
    }
    mlp = "model.layers.{0..3}.mlp"
    tensors = real_tensors("model", config, joined=True) | beside_the_experts(mlp, 512)
    tensors[f"{mlp}.experts.{{0..511}}.{{gate,up}}_proj.weight"] = (512, 2048)
    tensors[f"{mlp}.experts.{{0..511}}.down_proj.weight"] = (2048, 512)
    tensors["lm_head.weight"] = (151936, 2048)
    tensors["mtp.layers.0.mlp.experts.0.up_proj.weight"] = (512, 2048)
    assert check_layout(config, tensors).layers[0][1].mixer.top_k == 10


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3_5_text", {"attention_bias": True, "layer_types": None, "full_attention_interval": 2}),
        ("qwen3_next", {"norm_topk_prob": False, "decoder_sparse_step": 3, "linear_num_key_heads": 2}),
    ],
)
def test_other_settings(tmp_path, family, changes):
    assert error(families.write_family(tmp_path, family, **changes)).logprob_error <= 0.005


def test_ranks_may_get_unequal_numbers_of_key_heads(tmp_path):
    model = families.write_family(tmp_path, "qwen3_5_text", linear_num_key_heads=4, linear_num_value_heads=12)
    recipe = {"quantization": "int4"}
    assert sharded_logits(model, TOKENS, 3, **recipe) == sharded_logits(model, TOKENS, **recipe)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"output_gate_type": "sigmoid"}, 'output_gate_type "sigmoid"'),
        ({"attn_output_gate": False}, "attn_output_gate false"),
        ({"hidden_act": "gelu_new"}, 'hidden_act "gelu_new"'),
        ({"layer_types": ["linear_attention"]}, "1 entries, for 2 layers"),
        ({"layer_types": ["sliding_attention"] * 2}, "'sliding_attention'"),
        ({"linear_num_value_heads": 24}, "24 linear value heads, no multiple of 16"),
    ],
)
def test_what_would_change_the_result_is_refused_by_name(tmp_path, changes, message):
    tiny.edit_json(
        tiny.write_model(tmp_path) / "config.json", model_type="qwen3_5_text", head_dim=32, **changes
    )
    with pytest.raises(SetupError, match=message):
        LLM(tmp_path)


def test_decay_rates_are_correctly_rounded_and_pass_faults_on():
    found = decay_rates(np.array([0, 1, -np.inf, 200, np.nan], np.float32))
    np.testing.assert_array_equal(found, np.array([-1, -np.e, 0, -np.inf, np.nan], np.float32))


def test_a_gguf_file_with_a_prediction_layer_and_quantized_reordered_heads(tmp_path):
    changes = {"linear_value_head_dim": 32, "mtp_num_hidden_layers": 1}
    folder = families.write_family(tmp_path / "folder", "qwen3_5_text", **changes)
    tensors = load_file(folder / "model.safetensors")
    layer = {name: tensor for name, tensor in tensors.items() if name.startswith("model.layers.1.")}
    tensors |= {name.replace("model.layers.1.", "mtp.layers.0."): tensor for name, tensor in layer.items()}
    tensors["mtp.fc.weight"] = np.ones((96, 192), np.float32)
    save_file(tensors, folder / "model.safetensors")
    assert_gguf_matches(folder, tmp_path, exact=False)
    assert error(folder, to_gguf(folder, tmp_path / "q8_0.gguf", "q8_0")).mean_kl <= 0.02


@pytest.mark.parametrize(("kind", "value_dim"), [("Q4_0", 64), ("TQ2_0", 128), ("Q8_0", 48)])
def test_quantized_columns_are_put_back_in_order_whether_or_not_blocks_span_heads(kind, value_dim):
    settings = Settings(
        {
            "hidden_size": 3,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 6,
            "linear_value_head_dim": value_dim,
        }
    )
    stored = np.random.default_rng(0).standard_normal((3, 6 * value_dim), np.float32)
    ggml_type = gguf.GGMLQuantizationType[kind]
    blocks = gguf.quantize(stored, ggml_type).view(
        quantized.block_dtype(kind, *gguf.GGML_QUANT_SIZES[ggml_type])
    )
    found = FAMILIES["qwen3_5_text"].gguf.restore(
        settings, "model.layers.0.linear_attn.out_proj.weight", blocks
    )
    assert quantized.block_type(found) == kind
    assert quantized.shape_of(found) == stored.shape
    expected = quantized.to_floats(blocks).reshape(3, 6, -1)[:, [0, 2, 4, 1, 3, 5]]
    np.testing.assert_array_equal(quantized.to_floats(found), expected.reshape(3, -1))
