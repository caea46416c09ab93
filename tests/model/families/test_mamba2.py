"""Nemotron 3 and Granite 4: real layouts, the settings that the small configs leave alone, and refusals."""

import json
import math

import numpy as np
import pytest

from benchmarks import accuracy
from elinvar import SetupError
from elinvar.checkpoint.locate import locate
from tests.support import families
from tests.support.converter import TOKENS, assert_gguf_matches
from tests.support.layouts import check_layout
from tests.support.shards import sharded_logits

NEMOTRON = {
    "model_type": "nemotron_h",
    "vocab_size": 131072,
    "max_position_embeddings": 262144,
    "layer_norm_epsilon": 1e-5,
    "head_dim": 128,
    "sliding_window": None,
    "attention_bias": False,
    "conv_kernel": 4,
    "expand": 2,
    "n_groups": 8,
    "ssm_state_size": 128,
    "mamba_hidden_act": "silu",
    "mlp_hidden_act": "relu2",
    "time_step_min": 0.001,
    "tie_word_embeddings": False,
}
NANO_4B = NEMOTRON | {
    "hybrid_override_pattern": "M-M-M-MM-M-M*-M-M*-M-M-M*-M-M-MM*-MMM-M-M-",
    "hidden_size": 3136,
    "intermediate_size": 12544,
    "num_attention_heads": 40,
    "num_key_value_heads": 8,
    "mamba_num_heads": 96,
    "mamba_head_dim": 80,
}
NANO_30B = NEMOTRON | {
    "hybrid_override_pattern": "MEMEM*E" * 5 + "MEMEMEM*E" + "ME" * 4,
    "hidden_size": 2688,
    "num_attention_heads": 32,
    "num_key_value_heads": 2,
    "mamba_num_heads": 64,
    "mamba_head_dim": 64,
    "n_routed_experts": 128,
    "n_shared_experts": 1,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1856,
    "moe_shared_expert_intermediate_size": 3712,
    "routed_scaling_factor": 2.5,
    "time_step_limit": [0.0, math.inf],
}
SUPER_120B = NANO_30B | {
    "hybrid_override_pattern": "MEMEMEM*E" * 3 + "MEMEMEMEM*E" * 4 + "MEMEMEM*E" + "ME" * 4,
    "hidden_size": 4096,
    "mamba_num_heads": 128,
    "n_routed_experts": 512,
    "num_experts_per_tok": 22,
    "moe_intermediate_size": 2688,
    "moe_latent_size": 1024,
    "moe_shared_expert_intermediate_size": 5376,
    "routed_scaling_factor": 5.0,
    "num_nextn_predict_layers": 1,
    "mtp_hybrid_override_pattern": "*E",
    "time_step_limit": [0.0, {"__float__": "Infinity"}],
}
GRANITE = {
    "model_type": "granitemoehybrid",
    "vocab_size": 100352,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "normalization_function": "rmsnorm",
    "embedding_multiplier": 12,
    "residual_multiplier": 0.22,
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "position_embedding_type": "nope",
    "rope_scaling": None,
    "mamba_n_heads": 48,
    "mamba_n_groups": 1,
    "mamba_d_state": 128,
    "mamba_d_conv": 4,
    "mamba_expand": 2,
    "tie_word_embeddings": True,
}


def granite_layers(count, attending):
    kinds = ["attention" if index in attending else "mamba" for index in range(count)]
    return {"num_hidden_layers": count, "layer_types": kinds}


H_350M = GRANITE | granite_layers(32, (10, 13, 17, 27))
H_350M |= {
    "hidden_size": 768,
    "intermediate_size": 2048,
    "shared_intermediate_size": 2048,
    "mamba_d_head": 32,
}
H_TINY = GRANITE | granite_layers(40, (5, 15, 25, 35)) | {"num_local_experts": 64, "num_experts_per_tok": 6}
H_TINY |= {
    "hidden_size": 1536,
    "intermediate_size": 512,
    "shared_intermediate_size": 1024,
    "mamba_d_head": 64,
}
MICRO = GRANITE | granite_layers(40, range(40)) | {"position_embedding_type": "rope", "rope_theta": 10000000}
MICRO |= {"hidden_size": 2560, "intermediate_size": 8192, "shared_intermediate_size": 8192}
MICRO |= {"num_attention_heads": 40, "num_key_value_heads": 8}


def mamba_tensors(hidden, heads, head_dim, groups):
    inner = heads * head_dim
    channels = inner + 2 * groups * 128
    return {
        "in_proj.weight": (inner + channels + heads, hidden),
        "conv1d.weight": (channels, 1, 4),
        "conv1d.bias": (channels,),
        "{A_log,D,dt_bias}": (heads,),
        "norm.weight": (inner,),
        "out_proj.weight": (hidden, inner),
    }


def attention_tensors(config, head_dim):
    hidden = config["hidden_size"]
    queries = config["num_attention_heads"] * head_dim
    return {
        "q_proj.weight": (queries, hidden),
        "{k,v}_proj.weight": (config["num_key_value_heads"] * head_dim, hidden),
        "o_proj.weight": (hidden, queries),
    }


def ungated(module, hidden, intermediate):
    return {
        f"{module}up_proj.weight": (intermediate, hidden),
        f"{module}down_proj.weight": (hidden, intermediate),
    }


def nemotron_mixer(config, letter):
    hidden = config["hidden_size"]
    if letter == "M":
        return mamba_tensors(hidden, config["mamba_num_heads"], config["mamba_head_dim"], groups=8)
    if letter == "*":
        return attention_tensors(config, 128)
    if letter == "-":
        return ungated("", hidden, config["intermediate_size"])
    experts = config["n_routed_experts"]
    latent = config.get("moe_latent_size")
    tensors = {"gate.weight": (experts, hidden), "gate.e_score_correction_bias": (experts,)}
    tensors |= ungated(f"experts.{{0..{experts - 1}}}.", latent or hidden, config["moe_intermediate_size"])
    tensors |= ungated("shared_experts.", hidden, config["moe_shared_expert_intermediate_size"])
    if latent:
        tensors |= {"fc1_latent_proj.weight": (latent, hidden), "fc2_latent_proj.weight": (hidden, latent)}
    return tensors


def nemotron_tensors(config):
    hidden = config["hidden_size"]
    tensors = {"{backbone.embeddings,lm_head}.weight": (131072, hidden), "backbone.norm_f.weight": (hidden,)}
    for index, letter in enumerate(config["hybrid_override_pattern"]):
        tensors[f"backbone.layers.{index}.norm.weight"] = (hidden,)
        tensors |= under(f"backbone.layers.{index}.mixer", nemotron_mixer(config, letter))
    if config.get("num_nextn_predict_layers"):
        tensors["mtp.layers.0.eh_proj.weight"] = (hidden, 2 * hidden)
    return tensors


def granite_tensors(config):
    hidden = config["hidden_size"]
    shared = config["shared_intermediate_size"]
    every_layer = {
        "{input,post_attention}_layernorm.weight": (hidden,),
        "shared_mlp.input_linear.weight": (2 * shared, hidden),
        "shared_mlp.output_linear.weight": (hidden, shared),
    }
    if experts := config["num_local_experts"]:
        size = config["intermediate_size"]
        every_layer["block_sparse_moe.router.layer.weight"] = (experts, hidden)
        every_layer["block_sparse_moe.input_linear.weight"] = (experts, 2 * size, hidden)
        every_layer["block_sparse_moe.output_linear.weight"] = (experts, hidden, size)
    tensors = {"model.embed_tokens.weight": (100352, hidden), "model.norm.weight": (hidden,)}
    for index, kind in enumerate(config["layer_types"]):
        if kind == "mamba":
            mixer = under("mamba", mamba_tensors(hidden, 48, config["mamba_d_head"], groups=1))
        else:
            mixer = under("self_attn", attention_tensors(config, hidden // config["num_attention_heads"]))
        tensors |= under(f"model.layers.{index}", every_layer | mixer)
    return tensors


def under(module, tensors):
    return {f"{module}.{name}": shape for name, shape in tensors.items()}


def billions(decoder):
    return (decoder.layer_parameters + decoder.table_parameters) / 1e9


def logits(model):
    return accuracy.elinvar_logits(str(model), TOKENS)[0]


@pytest.mark.parametrize(
    ("config", "size"),
    [(NANO_4B, 3.97), (NANO_30B, 31.6), pytest.param(SUPER_120B, 120.6, marks=pytest.mark.slow)],
    ids=["Nano-4B", "Nano-30B-A3B", "Super-120B-A12B"],
)
def test_the_layouts_of_nemotron_3(config, size):
    assert billions(check_layout(config, nemotron_tensors(config))) == pytest.approx(size, rel=0.002)


@pytest.mark.parametrize(
    "name", ["nemotron_h_omni", "NemotronH_Nano_Omni_Reasoning_V3", "NemotronH_Nano_VL_V2"]
)
def test_the_layout_of_nemotron_3_with_vision_and_sound(name):
    text = NANO_30B | {"hybrid_override_pattern": "MEMEM*E"}
    tensors = under("language_model", nemotron_tensors(text))
    tensors["vision_model.radio_model.model.blocks.0.norm1.weight"] = (1280,)
    tensors["{mlp1.0,sound_projection.norm,sound_encoder.encoder.layers.0.norm_out}.weight"] = (1024,)
    decoder = check_layout({"model_type": name, "llm_config": text}, tensors)
    assert decoder.layers == check_layout(text, nemotron_tensors(text)).layers


@pytest.mark.parametrize(
    ("config", "size"), [(H_350M, 0.34), (H_TINY, 6.94), (MICRO, 3.4)], ids=["H-350M", "H-Tiny", "Micro"]
)
def test_the_layouts_of_granite_4(config, size):
    assert billions(check_layout(config, granite_tensors(config))) == pytest.approx(size, rel=0.002)


def test_a_bias_that_the_config_does_not_declare_is_refused():
    tensors = granite_tensors(H_350M) | {"model.layers.0.mamba.out_proj.bias": (768,)}
    with pytest.raises(SetupError, match=r"no use for: 'model\.layers\.0\.mamba\.out_proj\.bias'"):
        check_layout(H_350M, tensors)


NO_EXPERTS = {"num_local_experts": 0, "num_experts_per_tok": 0}
ONLY_MAMBA = {"layer_types": ["mamba"] * 3, "use_cache": False}  # Transformers' cache needs attention.
ROUTER = {"n_group": 3, "topk_group": 2, "norm_topk_prob": False}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("nemotron_h", ROUTER | {"use_bias": True, "mlp_bias": True, "use_conv_bias": False}),
        ("nemotron_h", {"n_groups": 1, "conv_kernel": 3, "time_step_limit": [0.02, 0.3]}),
        ("granitemoehybrid", {"mamba_n_groups": 3, "mamba_proj_bias": True, "attention_bias": True}),
        ("granitemoehybrid", NO_EXPERTS | {"position_embedding_type": "rope", "time_step_limit": [0.9, 1.2]}),
        ("granitemoehybrid", ONLY_MAMBA | {"mamba_n_heads": 8, "mamba_d_head": "auto"}),
    ],
)
def test_other_settings_whole_and_in_shards(tmp_path, family, changes):
    model = families.write_family(tmp_path, family, **changes)
    expected = accuracy.reference_logits(str(model), TOKENS)
    assert accuracy.compare(expected, logits(model), TOKENS).logprob_error <= 0.005
    assert sharded_logits(model, TOKENS[:40], 3, 2) == sharded_logits(model, TOKENS[:40])


@pytest.mark.parametrize("family", ["nemotron_h", "granitemoehybrid"])
def test_transformers_own_names_and_the_released_settings(tmp_path, family):
    network = families.network(family)
    expected = logits(families.save(network, tmp_path / "original"))
    model = families.save(network, tmp_path / "new", save_original_format=False)
    (model / "config.json").write_text(json.dumps(families.CONFIGS[family] | {"model_type": family}))
    assert np.array_equal(logits(model), expected)


ATTENDING = {"layer_types": ["attention"] * 3, "position_embedding_type": "rope"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes", "architecture"),
    [
        ("granitemoehybrid", NO_EXPERTS, "granitehybrid"),
        ("granitemoehybrid", ATTENDING | NO_EXPERTS, "granite"),
        ("granitemoehybrid", ATTENDING, "granitemoe"),
        ("nemotron_h", ROUTER | {"mamba_num_heads": 24, "moe_latent_size": None}, "nemotron_h_moe"),
    ],
)
def test_other_gguf_files(tmp_path, family, changes, architecture):
    folder = families.write_family(tmp_path / "folder", family, **changes)
    file = assert_gguf_matches(folder, tmp_path, exact=architecture in ("granite", "granitemoe"))
    assert locate(str(file)).gguf.values["general.architecture"] == architecture


def test_the_gguf_file_of_a_nemotron_whose_config_knows_no_experts(tmp_path):
    changes = {"hybrid_override_pattern": "M-*-M", "mamba_num_heads": 24}
    folder = families.write_family(tmp_path / "folder", "nemotron_h", **changes)
    config = json.loads((folder / "config.json").read_text()) | changes | {"num_hidden_layers": 5}
    released = {
        key: value for key, value in config.items() if "expert" not in key and "block_type" not in key
    }
    (folder / "config.json").write_text(json.dumps(released))
    # Transformers would fill in its defaults for experts, which early converters did not see.
    file = assert_gguf_matches(folder, tmp_path, exact=False, hparams=released)
    assert locate(str(file)).gguf.values["general.architecture"] == "nemotron_h"


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (NANO_4B | {"hybrid_override_pattern": "M-X"}, "hybrid_override_pattern.*'M-X'"),
        (NANO_4B | {"hybrid_override_pattern": "--"}, "some of Mamba"),
        (NANO_4B | {"layers_block_type": ["mamba", "conv"]}, "layers_block_type 'conv'"),
        (NANO_4B | {"block_configs": [{"block_type": "mamba"}]}, "block_configs"),
        (NANO_4B | {"mamba_hidden_act": "gelu"}, 'mamba_hidden_act "gelu"'),
        (NANO_4B | {"sliding_window": 512}, "sliding_window"),
        (NANO_4B | {"n_groups": 7}, "96 Mamba heads.*7 groups"),
        (NANO_4B | {"time_step_limit": [1, 0.5]}, r"time_step_limit.*\[1, 0\.5\]"),
        (NANO_4B | {"time_step_limit": [10**400, None]}, "time_step_limit"),
        (NANO_30B | {"n_shared_experts": 2}, "n_shared_experts 2"),
        ({"model_type": "nemotron_h_omni"}, "text_config.*missing"),
        (H_350M | {"position_embedding_type": "alibi"}, "position_embedding_type 'alibi'"),
        (H_350M | {"normalization_function": "layernorm"}, "normalization_function"),
        (H_350M | {"layer_types": ["mamba"]}, "1 entries, for 32 layers"),
        ({"model_type": "granite4_vision", "text_config": NANO_4B}, "model_type 'nemotron_h'"),
    ],
)
def test_what_would_change_the_result_is_refused_by_name(config, message):
    with pytest.raises(SetupError, match=message):
        check_layout(config, {})
