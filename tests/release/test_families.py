"""Fingerprints and digests of every family in every recipe.

Release 16785a5 wrote those of its families, and each later family came with its own.
Equal fingerprints give equal bits in every release, so an entry of families.json never changes.
To pin a new case, add it to CASES and run `python -m tests.release.test_families`.
"""

import hashlib
import json
import tempfile
from pathlib import Path

import msgspec
import numpy as np
import pytest

from elinvar import LLM, SamplingParams
from tests.support.fingerprints import base_of
from tests.support.gguf_files import write_gguf
from tests.support.seeded import FAMILIES, write_checkpoint

PINNED = Path(__file__).with_name("families.json")
RECIPES = [(weights, kv) for weights in ("none", "int8", "int4") for kv in ("f16", "int8")]
# Several blocks longer than every window.
PROMPT = [3 + index * index % 251 for index in range(200)]
PARAMS = [
    SamplingParams(max_tokens=40, ignore_eos=True, logprobs=3, temperature=0, prompt_logprobs=1),
    SamplingParams(max_tokens=40, ignore_eos=True, logprobs=3, seed=1, n=2),
    SamplingParams(max_tokens=6, ignore_eos=True, logprobs=1, seed=1, beam_width=2),
]
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
CASES = {family: {"family": family} for family in FAMILIES} | {
    "llama f16": {"family": "llama", "dtype": np.float16},
    "llama f32": {"family": "llama", "dtype": np.float32},
    "llama q8_0": {"family": "llama", "dtype": np.float32, "gguf": "Q8_0"},
    "llama q4_0": {"family": "llama", "dtype": np.float32, "gguf": "Q4_0"},
    "llama q5_0": {"family": "llama", "dtype": np.float32, "gguf": "Q5_0", "widen_weights": True},
    "llama with biases": {
        "family": "llama",
        "attention_bias": True,
        "mlp_bias": True,
        "hidden_act": "gelu_new",
        "rope_scaling": LLAMA3,
    },
    "mixtral with a window": {"family": "mixtral", "sliding_window": 50},
    "qwen3_moe normalized": {"family": "qwen3_moe", "norm_topk_prob": True},
    "gemma3_text without windows": {"family": "gemma3_text", "layer_types": ["full_attention"] * 8},
    "phi3 long": {"family": "phi3", "max_model_len": 2048},
}


def answers(folder, gguf=None, max_model_len=None, widen_weights=False, **checkpoint):
    model = write_checkpoint(folder, **checkpoint)
    if gguf:
        model = write_gguf(folder, folder / "model.gguf", lambda name: gguf)
    options = {"max_model_len": max_model_len, "widen_weights": widen_weights, "threads": 1}
    found = {}
    for weights, kv in RECIPES:
        llm = LLM(model, quantization=weights, kv_cache_dtype=kv, **options)
        outputs = llm.generate([PROMPT] * len(PARAMS), PARAMS)
        bits = [(output.prompt_logprobs, [s.logprobs for s in output.outputs]) for output in outputs]
        found[base_of(llm.fingerprint)] = hashlib.sha256(msgspec.msgpack.encode(bits)).hexdigest()[:24]
    return found


@pytest.mark.parametrize("case", CASES)
def test_a_family_keeps_its_fingerprints_and_its_bits(tmp_path, case):
    assert answers(tmp_path, **CASES[case]) == json.loads(PINNED.read_text())[case]


if __name__ == "__main__":
    pinned = json.loads(PINNED.read_text())
    for case in [case for case in CASES if case not in pinned]:
        with tempfile.TemporaryDirectory() as scratch:
            pinned[case] = answers(Path(scratch), **CASES[case])
    PINNED.write_text(json.dumps(pinned, indent=2) + "\n")
