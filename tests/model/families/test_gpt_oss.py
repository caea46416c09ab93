"""gpt-oss: MXFP4 experts from folders and GGUF, and the real checkpoints' layouts."""

import re
import shutil

import numpy as np
import pytest
import safetensors.torch

from benchmarks import accuracy
from elinvar import LLM, SamplingParams, SetupError
from elinvar.backend.cpu import CpuBackend
from elinvar.checkpoint.folder import ModelFolder
from elinvar.checkpoint.locate import locate
from elinvar.model.loading.loader import load_model, read_decoder
from elinvar.request.options import EngineOptions
from elinvar.tools.convert import convert_model
from tests.support import families, tiny
from tests.support.converter import TOKENS, assert_gguf_matches, to_gguf
from tests.support.layouts import check_layout
from tests.support.programs import run_rows
from tests.support.shards import sharded_logits

CONFIG_20B = {
    "model_type": "gpt_oss",
    "attention_bias": True,
    "experts_per_token": 4,
    "head_dim": 64,
    "hidden_act": "silu",
    "hidden_size": 2880,
    "initial_context_length": 4096,
    "intermediate_size": 2880,
    "layer_types": ["sliding_attention", "full_attention"] * 12,
    "max_position_embeddings": 131072,
    "num_attention_heads": 64,
    "num_experts_per_tok": 4,
    "num_hidden_layers": 24,
    "num_key_value_heads": 8,
    "num_local_experts": 32,
    "output_router_logits": False,
    "rms_norm_eps": 1e-5,
    "rope_scaling": {
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "factor": 32.0,
        "original_max_position_embeddings": 4096,
        "rope_type": "yarn",
        "truncate": False,
    },
    "rope_theta": 150000,
    "sliding_window": 128,
    "swiglu_limit": 7.0,
    "tie_word_embeddings": False,
    "vocab_size": 201088,
}
MXFP4 = {"quantization_config": {"quant_method": "mxfp4"}}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A checkpoint in MXFP4, and the floats that Transformers makes of it."""
    folder = tmp_path_factory.mktemp("gpt_oss")
    network = families.network("gpt_oss", **families.GGUF_CHANGES["gpt_oss"])
    packed = families.save_mxfp4(network, folder / "mxfp4")
    plain = families.save(network, folder / "floats")
    return packed, plain


def matrices(model, quantization=None):
    return load_model(locate(str(model)), CpuBackend(1), quantization, lambda done: None).weights.matrices


def test_mxfp4_is_close_to_transformers_floats(models):
    packed, plain = models
    found = accuracy.elinvar_logits(str(packed), TOKENS)[0]
    assert accuracy.compare(accuracy.reference_logits(str(plain), TOKENS), found, TOKENS).mean_kl <= 0.002
    (sample,) = (
        LLM(packed, threads=1).generate("Hello", SamplingParams(max_tokens=5, ignore_eos=True))[0].outputs
    )
    assert len(sample.token_ids) == 5


@pytest.mark.parametrize("quantization", ["none", "int8", "int4"])
def test_mxfp4_keeps_its_values_in_every_recipe_and_layout(models, tmp_path, quantization):
    packed, plain = models
    loaded = matrices(packed, quantization)
    assert {matrix.format for name, matrix in loaded.items() if ".experts." in name} == {"mxfp4"}
    down = loaded["model.layers.1.mlp.experts.3.down_proj.weight"]
    rows = run_rows(np.zeros((down.outputs, 1)), lambda ops, x, cpu: ops.embed(down)).logits()
    floats = safetensors.torch.load_file(plain / "model.safetensors")["model.layers.1.mlp.experts.down_proj"]
    assert np.array_equal(rows, floats[3].T)

    expected = sharded_logits(packed, TOKENS[:50], quantization=quantization)
    assert sharded_logits(packed, TOKENS[:50], 3, 2, quantization=quantization) == expected
    convert_model(str(packed), tmp_path, EngineOptions(quantization=quantization, threads=1))
    assert sharded_logits(tmp_path, TOKENS[:50]) == expected
    with safetensors.safe_open(tmp_path / "elinvar.safetensors", "numpy") as file:
        assert file.metadata()["elinvar_format"] == "2"


def test_mxfp4_in_gguf_gives_the_folders_bits(models, tmp_path):
    file = assert_gguf_matches(models[0], tmp_path)
    assert matrices(file, "int8")["model.layers.0.mlp.experts.0.gate_proj.weight"].format == "mxfp4"


def test_a_gguf_file_that_does_not_say_so_has_yarn_without_truncation(models, tmp_path):
    file = to_gguf(models[0], tmp_path / "new.gguf")
    before, after = file.read_bytes().split(b"yarn_truncate")
    (tmp_path / "old.gguf").write_bytes(before + b"some_other_id" + after)
    assert sharded_logits(tmp_path / "old.gguf", TOKENS[:50]) == sharded_logits(file, TOKENS[:50])


def test_a_fine_tune_with_blocks_twice_in_its_names_gives_the_same_bits(models, tmp_path):
    renamed = shutil.copytree(models[0], tmp_path / "renamed")
    tensors = safetensors.torch.load_file(models[0] / "model.safetensors")
    tensors = {re.sub("_(blocks|scales)$", r"_blocks_\1", name): tensor for name, tensor in tensors.items()}
    safetensors.torch.save_file(tensors, renamed / "model.safetensors")
    assert sharded_logits(renamed, TOKENS[:50]) == sharded_logits(models[0], TOKENS[:50])


def test_scales_that_are_missing_are_refused_by_name(models, tmp_path):
    broken = shutil.copytree(models[0], tmp_path / "broken")
    tensors = safetensors.torch.load_file(models[0] / "model.safetensors")
    del tensors["model.layers.2.mlp.experts.down_proj_scales"]
    safetensors.torch.save_file(tensors, broken / "model.safetensors")
    with pytest.raises(SetupError, match=r"lack the tensor .*layers\.2\.mlp\.experts\.down_proj_scales"):
        matrices(broken)


@pytest.mark.parametrize("is_mxfp4", [True, False])
def test_the_layout_of_gpt_oss_20b(is_mxfp4):
    layer = {
        "{input,post_attention}_layernorm.weight": (2880,),
        "self_attn.q_proj.weight": (4096, 2880),
        "self_attn.q_proj.bias": (4096,),
        "self_attn.{k,v}_proj.weight": (512, 2880),
        "self_attn.{k,v}_proj.bias": (512,),
        "self_attn.o_proj.weight": (2880, 4096),
        "self_attn.o_proj.bias": (2880,),
        "self_attn.sinks": (64,),
        "mlp.router.weight": (32, 2880),
        "mlp.router.bias": (32,),
        "mlp.experts.gate_up_proj_bias": (32, 5760),
        "mlp.experts.down_proj_bias": (32, 2880),
    }
    if is_mxfp4:
        layer["mlp.experts.gate_up_proj_blocks"] = (32, 5760, 90, 16)
        layer["mlp.experts.gate_up_proj_scales"] = (32, 5760, 90)
        layer["mlp.experts.down_proj_blocks"] = (32, 2880, 90, 16)
        layer["mlp.experts.down_proj_scales"] = (32, 2880, 90)
    else:
        layer["mlp.experts.gate_up_proj"] = (32, 2880, 5760)
        layer["mlp.experts.down_proj"] = (32, 2880, 2880)
    tensors = {"model.layers.{0..23}." + name: shape for name, shape in layer.items()}
    tensors |= {"{model.embed_tokens,lm_head}.weight": (201088, 2880), "model.norm.weight": (2880,)}
    decoder = check_layout(CONFIG_20B | (MXFP4 if is_mxfp4 else {}), tensors)
    assert round((decoder.layer_parameters + decoder.table_parameters) / 1e8) == 209
    assert decoder.max_positions == 131072


def test_the_defaults_are_those_of_the_real_models(tmp_path):
    def described(**config):
        (tmp_path / "config.json").write_text("{}")
        tiny.edit_json(tmp_path / "config.json", **config)
        return read_decoder(ModelFolder(tmp_path)).describe()

    assert described(model_type="gpt_oss", num_hidden_layers=24, num_experts=32) == described(**CONFIG_20B)
    with pytest.raises(SetupError, match="hidden_act"):
        described(**CONFIG_20B | {"hidden_act": "gelu_new"})
