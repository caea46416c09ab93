"""Whole models on the GPU back end. Without a GPU, its kernels run in Triton's interpreter."""

import logging
import random
from collections import Counter
from dataclasses import replace

import pytest
import torch
from msgspec import structs

from elinvar import LLM, SamplingParams
from elinvar.backend import devices
from elinvar.request.options import EngineOptions
from elinvar.tools.convert import convert_model
from tests.engine.test_invariance import alone, random_params, with_llm
from tests.model.test_families import TOKENS
from tests.support import tiny
from tests.support.server import run, serving

pytest.importorskip("triton")
HAS_GPU = torch.cuda.is_available()
# The interpreter takes a good part of a second for a step.
SCALE = 8 if HAS_GPU else 1


@pytest.mark.slow
@pytest.mark.parametrize(("quantization", "kv_cache_dtype"), [("none", "f16"), ("int4", "int8")])
def test_every_answer_is_what_it_is_alone(tmp_path, quantization, kv_cache_dtype):
    model, rng = tiny.write_model(tmp_path / "model", num_hidden_layers=1 + HAS_GPU), random.Random(3)
    recipe = {
        "device": "cuda",
        "quantization": quantization,
        "kv_cache_dtype": kv_cache_dtype,
        "max_model_len": 96,
    }
    # Every prompt ends just short of a block's edge, and every other one shares a cached block.
    fixed = {"max_tokens": 6, "ignore_eos": True, "stop": (), "n": 1, "beam_width": 1, "cache_salt": None}
    workload = [
        (
            [5, 6, 7] * 11 * (index % 2) + TOKENS[index : index + 28],
            replace(random_params(rng), **fixed, prompt_logprobs=None if index % 2 else 1),
        )
        for index in range(4 * SCALE)
    ]
    expected, happened = alone(model, recipe, workload), Counter()
    convert_model(str(model), tmp_path / "converted", EngineOptions(quantization=quantization))
    for source, options in (
        (model, {"max_num_batched_tokens": 41, "kv_cache_tokens": 128}),
        (tmp_path / "converted", {"speculate": "ngram", "prefill_policy": "fair", "kv_cache_tokens": 4096}),
    ):
        outputs, stats = with_llm(source, recipe | options, workload)
        assert outputs == expected and stats.used_blocks == 0
        happened.update(structs.asdict(stats))
    assert {"preemptions", "cached_tokens", "mixed_steps"} <= set(+happened)


@pytest.mark.slow
def test_serving(tiny_model):
    with serving(tiny_model, "--device", "cuda", "--max-model-len", 64, "--max-num-seqs", 4) as server:
        reply = server.complete(prompt="one", seed=1, max_tokens=3, guided_regex="[a-z]+")
    llm = LLM(tiny_model, device="cuda", kv_cache_tokens=64)
    assert (
        reply["choices"][0]["text"]
        == llm.generate("one", SamplingParams(seed=1, max_tokens=3, regex="[a-z]+"))[0].outputs[0].text
    )
    assert ("cuda2.sm" if HAS_GPU else "cuda2.interpreter") in reply["system_fingerprint"]


def test_without_a_gpu_it_says_so_in_one_line(tiny_model):
    result = run(
        "serve",
        tiny_model,
        "--port",
        0,
        "--device",
        "cuda",
        env={"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""},
    )
    assert (
        result.returncode == 1
        and result.stderr.count("\n") == 1
        and "--device cuda cannot be used" in result.stderr
    )


def test_an_unused_gpu_is_pointed_out(tiny_model, monkeypatch, caplog):
    monkeypatch.setattr(devices, "_DRIVER", __file__)
    with caplog.at_level(logging.WARNING):
        LLM(tiny_model, device="cpu")
        assert not caplog.text
        LLM(tiny_model)
    assert "--device cuda uses it" in caplog.text
