"""Digests that pin the arithmetic. One that changes needs a new ARITHMETIC_VERSION."""

import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest

from elinvar import LLM, SamplingParams
from tests.support.fingerprints import base_of

GOLDEN = json.loads(Path(__file__).with_name("golden.json").read_text())
SETTINGS = [
    {"temperature": 0, "prompt_logprobs": 2},
    {"seed": 1, "n": 2},
    {
        "seed": 2**64 - 1,
        "temperature": 0.7,
        "top_k": 40,
        "top_p": 0.9,
        "min_p": 0.02,
        "logprobs_mode": "processed",
    },
    {
        "seed": -5,
        "typical_p": 0.9,
        "repetition_penalty": 1.2,
        "presence_penalty": 0.5,
        "frequency_penalty": 0.3,
    },
]


def digest(model, recipe):
    quantization, kv_cache_dtype = recipe.split()
    llm = LLM(model, quantization=quantization, kv_cache_dtype=kv_cache_dtype)
    params = [SamplingParams(max_tokens=40, logprobs=3, **settings) for settings in SETTINGS]
    outputs = llm.generate(
        ["The balance spring keeps its rate, whatever the temperature, because"] * len(params), params
    )
    answers = [(output.prompt_logprobs, [(s.text, s.logprobs) for s in output.outputs]) for output in outputs]
    return [base_of(llm.fingerprint), hashlib.sha256(msgspec.msgpack.encode(answers)).hexdigest()[:24]]


@pytest.mark.parametrize("recipe", GOLDEN["tiny"])
def test_tiny_model(tiny_model, recipe):
    assert digest(tiny_model, recipe) == GOLDEN["tiny"][recipe]


@pytest.mark.parametrize("recipe", GOLDEN["small"])
def test_real_model(small_model, recipe):
    assert digest(small_model, recipe) == GOLDEN["small"][recipe]


def test_neither_numpys_kernels_nor_the_callers_float_mode_have_a_say(tiny_model):
    script = f"""
import ctypes, ctypes.util, json, platform
from tests.release.test_golden import LLM, SamplingParams, digest
from elinvar.backend.cpu import _kernels
found = digest({str(tiny_model)!r}, "int4 int8")
before = _kernels.arithmetic_digest("scalar", 1)
ctypes.CDLL(ctypes.util.find_library("m")).fesetround(0xC00 if platform.machine() == "x86_64" else 0xC00000)
print(json.dumps([found, _kernels.arithmetic_digest("scalar", 1) == before]))
"""
    env = os.environ | {"NPY_DISABLE_CPU_FEATURES": "X86_V3"}
    printed = subprocess.check_output([sys.executable, "-c", script], env=env, cwd=Path(__file__).parents[2])
    assert json.loads(printed) == [GOLDEN["tiny"]["int4 int8"], True]
