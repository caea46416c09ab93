"""Against Transformers in fp32. Only here are there tolerances on a model's results."""

from functools import cache

import ml_dtypes
import numpy as np
import pytest

from benchmarks import accuracy
from elinvar.backend.cpu import CpuBackend
from elinvar.checkpoint.locate import locate
from elinvar.model.loading.loader import load_model
from tests.support import tiny


@pytest.fixture(scope="module")
def tokens(small_model):
    tokens = accuracy.sample_tokens(small_model)
    assert len(tokens) == 1500
    return tokens


@pytest.fixture(scope="module")
def judge(small_model, tokens):
    reference = accuracy.reference_logits(small_model, tokens)
    return lambda logits: accuracy.compare(reference, logits, tokens)


@pytest.fixture(scope="module")
def judged(small_model, tokens, judge):
    """Gives a recipe's accuracy and its bytes of weights, and runs each recipe once."""

    @cache
    def run(quantization, kv_dtype="f16"):
        logits, size = accuracy.elinvar_logits(small_model, tokens, quantization, kv_dtype)
        return judge(logits), size

    return run


@pytest.mark.slow
def test_unquantized_log_probabilities(judged):
    assert judged("none")[0].logprob_error <= 0.005


@pytest.mark.slow
@pytest.mark.parametrize(
    ("quantization", "rival", "bits"), [("int8", accuracy.q8_0, 8.5), ("int4", accuracy.q4_0, 4.5)]
)
def test_quantizing_loses_no_more_than_llama_cpp_at_no_more_bits(
    small_model, tokens, judge, judged, quantization, rival, bits
):
    ours, size = judged(quantization)
    assert ours.mean_kl <= judge(accuracy.reference_logits(small_model, tokens, rival)).mean_kl
    in_layers, in_table = 106_168_320, 28_311_552
    assert 8 * size <= bits * in_layers + 8.5 * in_table


@pytest.mark.slow
def test_an_int8_kv_cache_loses_less_than_int8_weights(judged):
    assert judged("none", "int8")[0].mean_kl <= judged("int8")[0].mean_kl


LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


@pytest.mark.parametrize(
    "changes",
    [
        {"dtype": np.float32},
        {"dtype": np.float16, "tie_word_embeddings": True},
        {"dtype": ml_dtypes.bfloat16, "attention_bias": True, "mlp_bias": True},
        {"num_key_value_heads": 6, "head_dim": 128},
        {"rope_scaling": {"type": "linear", "factor": 4.0}},
        {"rope_scaling": {"rope_type": "llama3", **LLAMA3}},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}},
    ],
    ids=str,
)
def test_tiny_llamas_of_odd_sizes(tmp_path, changes):
    folder = str(tiny.write_model(tmp_path, hidden_size=78, **changes))
    tokens = np.random.default_rng(0).integers(0, tiny.TOKENS, 150).tolist()
    found, expected = accuracy.elinvar_logits(folder, tokens)[0], accuracy.reference_logits(folder, tokens)
    assert accuracy.compare(expected, found, tokens).logprob_error <= 0.005


def test_int4_keeps_the_early_down_projections_at_8_bits(tmp_path):
    folder = str(tiny.write_model(tmp_path / "model", num_hidden_layers=8))
    loaded = load_model(locate(folder), CpuBackend(1), "int4", lambda fraction: None)
    downs = [loaded.weights.matrices[f"model.layers.{layer}.mlp.down_proj.weight"] for layer in range(8)]
    assert [matrix.format for matrix in downs] == ["int8"] + ["int4"] * 7
