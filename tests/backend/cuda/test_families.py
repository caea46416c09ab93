"""Each family on the GPU back end: by value against Transformers, and bit for bit against itself."""

import pytest
import torch

from benchmarks import accuracy
from elinvar import SamplingParams
from elinvar.model.families import FAMILIES
from tests.engine.test_invariance import alone, with_llm
from tests.support import families
from tests.support.converter import TOKENS

pytest.importorskip("triton")
pytestmark = pytest.mark.slow

HAS_GPU = torch.cuda.is_available()
# The interpreter is slow. Between them, these have every operation.
INTERPRETED_FAMILIES = [
    "qwen3_5_moe_text",
    "gemma4",
    "gpt_oss",
    "nemotron_h",
    "glm4_moe_lite",
    "lfm2",
    "gpt2",
]

# What makes a model quick in the interpreter.
NARROW = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
SMALLER = {
    "qwen3_5_text": {
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 1,
    },
    "gemma4": {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "gpt_oss": {"num_hidden_layers": 2, "num_local_experts": 3, "num_experts_per_tok": 2},
}


@pytest.mark.parametrize("family", FAMILIES if HAS_GPU else INTERPRETED_FAMILIES)
def test_against_transformers(tmp_path, family):
    model = str(families.write_family(tmp_path, family))
    tokens = TOKENS[: 45 if HAS_GPU else 12]
    found = accuracy.elinvar_logits(model, tokens, device="cuda")[0]
    assert accuracy.compare(accuracy.reference_logits(model, tokens), found, tokens).logprob_error <= 0.005


@pytest.mark.parametrize("family", SMALLER)
def test_every_answer_is_what_it_is_alone(tmp_path, family):
    model = families.write_family(tmp_path, family, **({} if HAS_GPU else NARROW | SMALLER[family]))
    recipe = {"device": "cuda", "max_model_len": 128, "kv_cache_tokens": 2048}
    # Prompts and answers are made of two tokens, so that some drafts are right and some wrong.
    prefix = [50, 51, 51] * 12
    prompts = [prefix, [50, 50, 51] * 2, [*prefix, 51, 50]]
    if HAS_GPU:
        prompts += [prefix * (index % 3) + TOKENS[: index + 1] for index in range(20)]
    settings = {"max_tokens": 24 if HAS_GPU else 4, "logit_bias": {50: 20, 51: 20}, "logprobs": 2}
    workload = [(prompt, SamplingParams(seed=seed, **settings)) for seed, prompt in enumerate(prompts)]

    crowd = {"speculate": "ngram", "max_num_seqs": 7 if HAS_GPU else 2, "max_num_batched_tokens": 29}
    outputs, stats = with_llm(model, recipe | crowd, workload)
    assert outputs == alone(model, recipe, workload)
    assert stats.cached_tokens and stats.mixed_steps
    assert 0 < stats.accepted_drafts < stats.drafted_tokens
