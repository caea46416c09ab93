"""Each family: by value against Transformers, and bit for bit against itself."""

import json
import random
from dataclasses import replace

import pytest
import torch

from benchmarks import accuracy
from elinvar import LLM, SamplingParams, SetupError
from elinvar.backend.cpu import _kernels
from elinvar.model.families import FAMILIES
from elinvar.request.options import EngineOptions
from elinvar.tools.convert import convert_model
from tests.engine.test_invariance import CONTEXT, alone, random_options, random_workload, with_llm
from tests.support import families, tiny
from tests.support.converter import TOKENS, assert_gguf_matches
from tests.support.shards import sharded_logits

PARAMS = SamplingParams(seed=0, max_tokens=8, logprobs=1)
SHORT_AND_FREE = {"max_tokens": 16, "regex": None, "json_schema": None}
"""A grammar would start a process, and has nothing to do with the family."""
RECIPES = [
    {"quantization": "none", "kv_cache_dtype": "f16"},
    {"quantization": "int8", "kv_cache_dtype": "int8"},
    {"quantization": "int4", "kv_cache_dtype": "f16"},
]
LAYOUTS = {"none": (2, 1), "int8": (2, 2), "int4": (2, 3)}
"""Each recipe's ranks and stages."""


@pytest.fixture(scope="module", params=FAMILIES)
def model(request, tmp_path_factory):
    return families.write_family(tmp_path_factory.mktemp(request.param), request.param)


def error(model, tokens=TOKENS, quantization="none"):
    found = accuracy.elinvar_logits(str(model), tokens, quantization)[0]
    return accuracy.compare(accuracy.reference_logits(str(model), tokens), found, tokens)


def answer(model):
    llm = LLM(model)
    return llm.fingerprint, llm.generate(TOKENS[:80], PARAMS)


def test_log_probabilities(model):
    expected = accuracy.reference_logits(str(model), TOKENS)
    plain, rounded = (accuracy.elinvar_logits(str(model), TOKENS, recipe)[0] for recipe in ("none", "int8"))
    assert accuracy.compare(expected, plain, TOKENS).logprob_error <= 0.005
    assert accuracy.compare(expected, rounded, TOKENS).mean_kl <= 0.02


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe["quantization"])
def test_neither_shards_nor_instruction_sets_nor_converting_change_a_bit(
    model, tmp_path, monkeypatch, recipe
):
    tokens = TOKENS[:70]
    expected = sharded_logits(model, tokens, **recipe)
    ranks, stages = LAYOUTS[recipe["quantization"]]
    assert sharded_logits(model, tokens, ranks, stages, **recipe) == expected
    convert_model(str(model), tmp_path, EngineOptions(quantization=recipe["quantization"], threads=1))
    assert sharded_logits(tmp_path, tokens, 1, 2, **recipe) == expected
    for kernel_set in _kernels.supported_sets()[1:]:
        monkeypatch.setenv("ELINVAR_ISA", kernel_set)
        assert sharded_logits(tmp_path, tokens, **recipe) == expected


def test_neighbours_change_no_bit(model):
    rng = random.Random(json.loads((model / "config.json").read_text())["model_type"])
    recipe = rng.choice(RECIPES) | {"max_model_len": CONTEXT}
    workload = [(prompt, replace(params, **SHORT_AND_FREE)) for prompt, params in random_workload(rng, 8)]
    expected = alone(model, recipe, workload)
    for _ in range(2):
        assert with_llm(model, recipe | random_options(rng) | {"threads": 1}, workload)[0] == expected


@pytest.mark.parametrize(
    "family", [name for name in FAMILIES if families.GGUF_CHANGES.get(name, {}) is not None]
)
def test_gguf_from_llama_cpps_converter(tmp_path, family):
    folder = families.write_family(tmp_path / "folder", family, **families.GGUF_CHANGES.get(family, {}))
    file = assert_gguf_matches(folder, tmp_path, exact=family not in families.GGUF_FOLDED)
    convert_model(str(file), tmp_path / "converted", EngineOptions(threads=1))
    assert sharded_logits(tmp_path / "converted", TOKENS[:70]) == sharded_logits(file, TOKENS[:70], 2, 2)


@pytest.mark.slow
def test_real_gpt2():
    model = "openai-community/gpt2"
    assert error(model, accuracy.sample_tokens(model)[:400]).logprob_error <= 0.005


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        (
            "qwen3_moe",
            {
                "norm_topk_prob": True,
                "decoder_sparse_step": 3,
                "use_sliding_window": True,
                "sliding_window": 20,
            },
        ),
        ("qwen3", {"attention_bias": True}),
        ("smollm3", {"no_rope_layers": [0, 1, 0, 0], "use_sliding_window": True, "sliding_window": 20}),
        ("gpt2", {"scale_attn_weights": False, "n_inner": 50, "tie_word_embeddings": False}),
        (
            "qwen2",
            {
                "rope_scaling": {
                    "type": "yarn",
                    "factor": 4.0,
                    "mscale": 2.0,
                    "mscale_all_dim": 1.0,
                    "truncate": False,
                    "beta_fast": 8,
                }
            },
        ),
    ],
)
def test_other_settings(tmp_path, family, changes):
    assert error(families.write_family(tmp_path, family, **changes)).logprob_error <= 0.005


def test_the_context_limit_picks_longropes_table(tmp_path):
    model = families.write_family(tmp_path, "phi3")
    assert error(model, TOKENS[:100]).logprob_error <= 0.005
    default, short, long = (LLM(model, max_model_len=length) for length in (None, 90, 101))
    assert default.fingerprint == short.fingerprint != long.fingerprint
    assert default._engine.info.max_model_len == 100


def test_without_max_tokens_a_sliding_window_model_ends_at_its_context(tmp_path):
    llm = LLM(families.write_family(tmp_path, "mistral"))
    (sample,) = llm.generate([5], SamplingParams(ignore_eos=True))[0].outputs
    assert (len(sample.token_ids), sample.stop_reason) == (511, "max_model_len")


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "gemma3", "gemma2", "gpt2"])
def test_every_way_that_transformers_saves(tmp_path, family):
    network = families.network(family).to(torch.bfloat16)
    expected = answer(families.save(network, tmp_path / "plain"))
    assert (
        answer(families.save(network, tmp_path / "new", save_original_format=False, max_shard_size="200KB"))
        == expected
    )
    if network.config.tie_word_embeddings:
        assert answer(families.save(network.base_model, tmp_path / "headless")) == expected


@pytest.mark.parametrize("family", ["gemma2", "gemma3_text", "qwen2", "phi3", "llama", "smollm3"])
def test_a_config_as_transformers_4_wrote_it(tmp_path, family):
    expected = answer(families.write_family(tmp_path, family))
    given = families.SIZES | families.TOKENS | families.FAMILIES[family]
    (tmp_path / "config.json").write_text(json.dumps(given | {"model_type": family}))
    assert answer(tmp_path) == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic rotary scaling.*yarn"),
        ({"rope_scaling": {"type": "longrope", "short_factor": [1]}}, "short_factor.*10 numbers"),
        ({"rope_scaling": {"type": "yarn", "rope_theta": 1}}, "do not fit together"),
        ({"hidden_act": "relu"}, "hidden_act 'relu'.*silu"),
        ({"quantization_config": {"quant_method": "aqlm"}}, "aqlm.*--quantization"),
        ({"model_type": "gemma", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"model_type": "mistral", "layer_types": ["chunked_attention"] * 2}, "'chunked_attention'"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "9 of only 8 experts"),
        ({"model_type": "smollm3", "no_rope_layers": [1]}, "no_rope_layers.*each of 2 layers"),
        ({"tie_word_embeddings": True}, "different lm_head.weight; set tie_word_embeddings"),
    ],
)
def test_what_would_change_the_result_is_refused_by_name(tmp_path, changes, message):
    tiny.edit_json(tiny.write_model(tmp_path) / "config.json", **changes)
    with pytest.raises(SetupError, match=message):
        LLM(tmp_path)
