"""GGUF's settings mean what they mean to llama.cpp, whose converter and vocabularies are the test."""

import math
import shutil

import numpy as np
import pytest
import transformers

from benchmarks import accuracy
from benchmarks.peers import llama_cpp_source
from elinvar import LLM, SamplingParams, SetupError
from elinvar.checkpoint.gguf import metadata
from elinvar.checkpoint.gguf.layout import LayoutReader
from elinvar.checkpoint.locate import locate
from elinvar.model.gguf import less_one, log_of_negated
from elinvar.model.loading.loader import read_decoder
from tests.fuzz import gguf_headers
from tests.support import families
from tests.support.converter import assert_gguf_matches

YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}


def write_header(tmp_path, architecture, changes):
    header = gguf_headers.header(architecture, "gpt2", "F32", changes)
    return gguf_headers.write_file(tmp_path / "model.gguf", header)


def rotary(file):
    return next(read_decoder(locate(str(file))).mixers()).rotary


@pytest.mark.parametrize(
    ("family", "changes", "options"),
    [
        ("qwen3", {"rope_scaling": YARN | {"beta_fast": 4.0, "beta_slow": 0.5, "truncate": False}}, {}),
        ("qwen3", {"rope_scaling": YARN | {"attention_factor": 1.5}}, {}),
        ("qwen3_moe", {}, {"fuse_qkv": True}),
        ("llama", {"attention_bias": True, "mlp_bias": True}, {"fuse_qkv": True}),
        ("phi3", {"rope_scaling": None, "sliding_window": None}, {}),
        ("gemma2", {"num_hidden_layers": 46, "query_pre_attn_scalar": 16, "intermediate_size": 8}, {}),
    ],
)
def test_other_settings_and_the_converters_options(tmp_path, family, changes, options):
    folder = families.write_family(
        tmp_path / "folder", family, **families.GGUF_CHANGES.get(family, {}) | changes
    )
    assert_gguf_matches(folder, tmp_path, **options)


@pytest.mark.parametrize("family", ["gemma3_text", "phi3", "gpt2"])
def test_a_quantized_file_of_the_converter(tmp_path, family):
    folder = families.write_family(tmp_path / "folder", family, **families.GGUF_CHANGES.get(family, {}))
    file = llama_cpp_source.convert(folder, tmp_path / "model.gguf", "q8_0", any_vocabulary=True)
    tokens = list(range(3, 100))
    expected, found = (accuracy.elinvar_logits(str(model), tokens)[0] for model in (folder, file))
    assert accuracy.compare(expected, found, tokens).mean_kl <= 0.02


@pytest.mark.slow
def test_real_gpt2(tmp_path):
    model = "openai-community/gpt2"
    # The converter fails on the causal masks that the published file holds, and Transformers drops them.
    folder = tmp_path / "gpt2"
    shutil.copytree(locate(model).path, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    transformers.AutoModelForCausalLM.from_pretrained(locate(model).path).save_pretrained(folder)
    file = llama_cpp_source.convert(folder, tmp_path / "gpt2.gguf", "f32")
    shutil.rmtree(folder)
    params = SamplingParams(seed=0, max_tokens=20, logprobs=1)
    prompt = "It's 1969, and the naïve astronaut said:\n"
    assert LLM(file).generate(prompt, params) == LLM(model).generate(prompt, params)
    file.unlink()


@pytest.mark.parametrize(
    ("architecture", "changes", "scale"),
    [
        ("llama", {"attn_factor": 1.25}, 1.25),
        ("qwen3", {"attn_factor": 1.25, "type": "linear"}, 1.25),
        ("qwen3", {"attn_factor": 1.25, "type": "none"}, 1.25),
        ("qwen3", {"attn_factor": 0.5}, 0.5 * (1 + 0.1 * math.log(2))),
        ("qwen3", {"yarn_log_multiplier": 1.0}, 1),
        ("qwen3", {"yarn_attn_factor": 1.5, "attn_factor": 0.5}, 0.75),
    ],
)
def test_factors_scale_the_rotation_and_keep_its_frequencies(tmp_path, architecture, changes, scale):
    keys = {f"{architecture}.rope.scaling.{key}": value for key, value in changes.items()}
    scaled = rotary(write_header(tmp_path, architecture, keys))
    kind = {key: value for key, value in keys.items() if key.endswith(".type")}
    (tmp_path / "plain").mkdir()
    assert scaled.frequencies == rotary(write_header(tmp_path / "plain", architecture, kind)).frequencies
    assert scaled.scale == pytest.approx(scale, rel=1e-12)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"qwen3.rope.scaling.yarn_ext_factor": 0.5}, "yarn_ext_factor 0.5 in .*model.gguf is not supported"),
        ({"qwen3.rope.scaling.type": "spiral"}, "spiral"),
        ({"qwen3.attention.causal": False}, "attention.causal false"),
        ({"prism.hadamard.version": 1}, "rotated"),
        ({"general.type": "adapter"}, "LoRA adapter in GGUF"),
        ({"qwen3.nextn_predict_layers": 1}, "leaves no other layer"),
    ],
)
def test_what_would_change_the_result_is_refused_by_name(tmp_path, changes, message):
    with pytest.raises(SetupError, match=message):
        LLM(write_header(tmp_path, "qwen3", changes))


def test_a_vision_tower_beside_the_file_is_passed_over(tmp_path):
    file = write_header(tmp_path, "qwen3", {})
    (tmp_path / "mmproj-F16.gguf").write_bytes(b"GGUF")
    assert locate(str(tmp_path)).path == file


@pytest.mark.parametrize(
    ("vocabulary", "ends"),
    [
        ("qwen2", {"<|endoftext|>", "<|im_end|>"}),
        ("phi-3", {"<|endoftext|>", "<|end|>"}),
        ("llama-bpe", {"<|end_of_text|>", "<|eot_id|>"}),
        ("gemma-4", {"<eos>", "<turn|>", "<|tool_response>"}),
    ],
)
def test_end_tokens_of_real_vocabularies(vocabulary, ends):
    path = llama_cpp_source.source_folder() / f"models/ggml-vocab-{vocabulary}.gguf"
    with path.open("rb") as file:
        values, _ = LayoutReader(path, file).read()
    assert {values["tokenizer.ggml.tokens"][token] for token in metadata.end_ids(values)} == ends


def test_harmonys_end_of_a_message_ends_no_answer():
    pieces = ["<|end|>", "<|return|>", "<|call|>"]
    values = {"tokens": pieces, "token_type": [3] * 3, "eot_token_id": 0}
    assert metadata.end_ids({f"tokenizer.ggml.{key}": value for key, value in values.items()}) == [1, 2]


def test_folded_values_come_back():
    weights = np.random.default_rng(0).standard_normal(2000, np.float32) * np.logspace(-6, 3, 2000, dtype="f")
    assert (less_one(weights + 1) + 1 == weights + 1).all()
    rates = -np.abs(weights)
    assert np.allclose(-np.exp(log_of_negated(rates)), rates, rtol=2e-6, atol=0)
    with pytest.raises(SetupError, match="not negative"):
        log_of_negated(weights)
