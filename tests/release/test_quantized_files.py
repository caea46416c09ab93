"""A quantized file's bits: widened, as release 16785a5 stored them, and at its own size.

The samples in widened/ were written by that release, from `mixed_file`. Nothing here may ever change.
"""

import json
from pathlib import Path

import numpy as np
import pytest

from elinvar import LLM
from tests.checkpoint.test_prequantized import write_sample
from tests.release.test_formats import behaviour
from tests.support import tiny
from tests.support.gguf_files import write_gguf
from tests.support.server import run

WIDENED = Path(__file__).with_name("widened")
FORMAT_3 = Path(__file__).parents[1] / "tools/format-3"
PINNED = Path(__file__).with_name("quantized.json")
TYPES = {
    "embed_tokens": "Q6_K",
    "q_proj": "Q4_K",
    "k_proj": "Q2_K",
    "v_proj": "Q5_K",
    "o_proj": "Q5_0",
    "gate_proj": "IQ4_XS",
    "up_proj": "Q3_K",
    "down_proj": "IQ4_NL",
}


def mixed_file(folder):
    sizes = {"hidden_size": 256, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    settings = {
        "head_dim": 32,
        "tie_word_embeddings": True,
        "rope_parameters": {"rope_theta": 1e4, "rope_type": "default"},
    }
    source = tiny.write_model(folder / "source", np.float32, **sizes, **settings, num_hidden_layers=1)
    return write_gguf(source, folder / "model.gguf", lambda name: TYPES[name.split(".")[-2]])


def batch(folder, output):
    flags = ["--output", output, "--max-tokens", 5, "--seed", 3]
    return run("batch", "model.gguf", WIDENED / "batch-input.jsonl", *flags, cwd=folder)


def new_arithmetic(folder):
    """Each kind that came after that release."""
    seeded = tiny.write_model(folder / "seeded", head_dim=80)
    return {
        "K-quants": behaviour(LLM(mixed_file(folder))),
        "int8 attention": behaviour(LLM(seeded, attention="int8")),
        **{
            sample: behaviour(LLM(write_sample(folder / sample, sample)))
            for sample in ("awq", "gptq-desc-act", "compressed-w8a8", "fp8-blocks")
        },
    }


def test_widening_gives_the_released_bits_and_so_does_a_model_that_was_converted_with_it(tmp_path):
    expected = json.loads((WIDENED / "answer.json").read_text())
    file = mixed_file(tmp_path)
    assert behaviour(LLM(file, widen_weights=True)) == behaviour(LLM(WIDENED / "converted")) == expected
    run("convert", file, "--output", tmp_path / "converted", "--widen-weights", check=True)
    assert behaviour(LLM(tmp_path / "converted")) == expected
    assert behaviour(LLM(file))[0] != expected[0]


def test_a_batch_that_was_begun_on_widened_weights_resumes_on_them_by_the_same_command(tmp_path):
    mixed_file(tmp_path)
    whole = (WIDENED / "batch-whole.jsonl").read_bytes()
    (tmp_path / "results.jsonl").write_bytes(whole[: len(whole) // 2])
    result = batch(tmp_path, "results.jsonl")
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "results.jsonl").read_bytes() == whole


def test_new_arithmetic_keeps_its_bits(tmp_path):
    assert new_arithmetic(tmp_path) == json.loads(PINNED.read_text())


@pytest.mark.parametrize("kind", ["K-quants", "gptq-desc-act"])
def test_a_model_of_format_version_3_opens(kind):
    assert behaviour(LLM(FORMAT_3 / kind)) == json.loads(PINNED.read_text())[kind]
