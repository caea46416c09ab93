"""Folders in AWQ, GPTQ, compressed-tensors and FP8, as those formats' own libraries wrote them."""

import json
import random

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from benchmarks import accuracy
from elinvar import LLM, SamplingParams, SetupError
from elinvar.checkpoint import quantized
from elinvar.checkpoint.locate import locate
from elinvar.model.loading.architecture import open_tensors
from elinvar.request.options import EngineOptions
from elinvar.tools.convert import convert_model
from tests.checkpoint.prequantized.write_samples import HERE, SAMPLES, SIZES, digest
from tests.engine.test_invariance import CONTEXT, alone, random_options, random_workload, with_llm
from tests.model.test_families import TOKENS
from tests.support import families, tiny
from tests.support.shards import sharded_logits

PARAMS = SamplingParams(seed=0, max_tokens=8, ignore_eos=True, logprobs=1)


def recorded(sample, key):
    with safe_open(HERE / f"{sample}.safetensors", "pt") as file:
        return json.loads(file.metadata()[key])


def write_sample(folder, sample, edit=None, **settings):
    """The library's matrices and config, with the rest of the model around them."""
    tiny.write_model(folder, **SIZES, quantization_config=recorded(sample, "quantization_config") | settings)
    tensors = load_file(folder / "model.safetensors")
    for module in recorded(sample, "values"):
        del tensors[f"{module}.weight"]
    tensors |= load_file(HERE / f"{sample}.safetensors")
    if edit:
        edit(tensors)
    save_file(tensors, folder / "model.safetensors")
    return folder


def dequantized(folder, target):
    stored = open_tensors(locate(str(folder)))

    def edit(weights):
        weights |= {name: quantized.to_floats(stored.tensor(name)) for name in weights}

    return tiny.write_model(target, "float32", edit, **SIZES)


@pytest.mark.parametrize("sample", SAMPLES)
def test_every_value_is_the_librarys(sample, tmp_path):
    stored = open_tensors(locate(str(write_sample(tmp_path, sample))))
    for module, (dtype, expected) in recorded(sample, "values").items():
        blocks = stored.tensor(f"{module}.weight")
        assert quantized.block_type(blocks) in quantized.NATIVE
        # The library rounds its products to the model's type.
        assert digest(torch.tensor(quantized.to_floats(blocks)).to(getattr(torch, dtype))) == expected


@pytest.mark.parametrize("sample", SAMPLES)
def test_a_folder_answers_as_its_values_do_in_every_layout_and_when_converted(sample, tmp_path):
    folder = write_sample(tmp_path / "quantized", sample)
    floats = dequantized(folder, tmp_path / "floats")
    found, size = accuracy.elinvar_logits(str(folder), TOKENS)
    expected = accuracy.elinvar_logits(str(floats), TOKENS)[0]
    if "fp8" in sample:
        assert torch.equal(found, expected)
    else:
        assert accuracy.compare(expected, found, TOKENS).mean_kl <= 0.005
    assert size < 1.35 * (folder / "model.safetensors").stat().st_size  # Padding to 64 rows counts here.
    assert sharded_logits(folder, TOKENS, 2) == sharded_logits(folder, TOKENS)
    assert sharded_logits(folder, TOKENS, quantization="int8") == sharded_logits(
        floats, TOKENS, quantization="int8"
    )

    convert_model(str(folder), tmp_path / "converted", EngineOptions())
    original, converted = LLM(folder), LLM(tmp_path / "converted")
    assert "-w.native-" in original.fingerprint
    assert converted.fingerprint == original.fingerprint
    assert converted.generate("one", PARAMS) == original.generate("one", PARAMS)


def test_reordered_inputs_answer_as_they_do_alone(tmp_path):
    folder = write_sample(tmp_path, "gptq-desc-act")
    rng, recipe = random.Random(0), {"max_model_len": CONTEXT}
    workload = random_workload(rng, 8)
    assert with_llm(folder, recipe | random_options(rng), workload)[0] == alone(folder, recipe, workload)


def test_the_order_of_inputs_is_in_the_fingerprint(tmp_path):
    def swap_two_inputs(tensors):
        groups = tensors["model.layers.0.mlp.up_proj.g_idx"]
        other = (groups != groups[0]).nonzero()[0].item()
        groups[[0, other]] = groups[[other, 0]]

    edited = write_sample(tmp_path / "edited", "gptq-desc-act", swap_two_inputs)
    assert LLM(edited).fingerprint != LLM(write_sample(tmp_path / "plain", "gptq-desc-act")).fingerprint


def test_the_zero_biases_that_autogptq_adds_are_passed_over_and_others_are_not(tmp_path):
    def with_bias(name, value):
        bias = {"model.layers.0.mlp.up_proj.bias": torch.full((128,), value)}
        return write_sample(tmp_path / name, "gptq-3-bits", lambda tensors: tensors.update(bias))

    assert (
        LLM(with_bias("zero", 0.0)).fingerprint
        == LLM(write_sample(tmp_path / "plain", "gptq-3-bits")).fingerprint
    )
    with pytest.raises(SetupError, match=r"no use for.*up_proj\.bias"):
        LLM(with_bias("one", 1.0))


@pytest.mark.parametrize(("family", "block"), [("qwen3_5_moe_text", 64), ("glm4_moe_lite", 64), ("phi3", 16)])
def test_fp8_in_stacked_experts_joined_matrices_and_blocks_of_any_size(family, block, tmp_path):
    sizes = {} if family == "phi3" else {"hidden_size": 128, "moe_intermediate_size": 64}
    folder = families.save(families.network(family, **sizes), tmp_path / "fp8", save_original_format=False)
    floats = load_file(folder / "model.safetensors")
    tensors = dict(floats)
    for name, weights in floats.items():
        if name.removesuffix(".weight").endswith("proj"):
            *experts, outputs, inputs = weights.shape
            scales = torch.rand(*experts, -(-outputs // block), -(-inputs // block)) / 300 + 0.002
            spread = scales.repeat_interleave(block, -1).repeat_interleave(block, -2)[..., :outputs, :inputs]
            tensors[name] = (weights / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = scales
            floats[name] = tensors[name].float() * spread
    save_file(floats, folder / "model.safetensors")
    expected = sharded_logits(folder, TOKENS)
    save_file(tensors, folder / "model.safetensors")
    settings = {"quant_method": "fp8", "weight_block_size": [block, block]}
    tiny.edit_json(folder / "config.json", quantization_config=settings)
    assert sharded_logits(folder, TOKENS) == expected


UP = "model.layers.0.mlp.up_proj"


@pytest.mark.parametrize(
    ("sample", "edit", "settings", "message"),
    [
        ("awq", None, {"version": "GEMV"}, "awq weights with version 'gemv' are not supported"),
        ("awq", None, {"quant_method": "bitsandbytes"}, "bitsandbytes weights are not supported"),
        ("gptq-3-bits", None, {"checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
        ("compressed-w4a16", None, {"format": "nvfp4-pack-quantized"}, "format 'nvfp4-pack-quantized'"),
        ("compressed-w4a16", None, {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        ("awq", lambda tensors: tensors.pop(f"{UP}.qzeros"), {}, r"up_proj\.qzeros is missing"),
        ("awq", lambda tensors: tensors.update({f"{UP}.scales": torch.ones(3, 128)}), {}, "differ in size"),
        ("gptq-desc-act", lambda tensors: tensors[f"{UP}.g_idx"].add_(1), {}, "does not name a group"),
        ("fp8-blocks", lambda tensors: tensors.pop(f"{UP}.weight_scale_inv"), {}, "weight_scale is missing"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(sample, edit, settings, message, tmp_path):
    with pytest.raises(SetupError, match=message):
        LLM(write_sample(tmp_path, sample, edit, **settings))
