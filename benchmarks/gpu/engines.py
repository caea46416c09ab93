"""Keeps the last engine loaded, for the next stage that wants the same one."""

import gc
import time
from typing import Any

import numpy as np
import torch

from benchmarks.gpu.run import Run
from benchmarks.gpu.sizes import Batch, Depth
from elinvar import LLM, SamplingParams
from elinvar.backend.cuda.interpreter import is_interpreted

DEVICE = "cpu" if is_interpreted() else "cuda"
"""Where PyTorch's tensors are."""

Prompts = list[list[int]]

_loaded: dict[str, LLM] = {}


def load(run: Run, depth: Depth, **options: Any) -> LLM:
    """The caller must have let go of the engine before, since a cache takes most of the free memory."""
    options = {"max_model_len": run.sizes.context} | options
    key = ", ".join([f"{depth} model", *(f"{name}={value}" for name, value in options.items())])
    if key not in _loaded:
        release()
        model = run.sizes.write_model(depth)
        started = time.perf_counter()
        _loaded[key] = LLM(model, device="cuda", **options)
        run.say(f"Start-up: {time.perf_counter() - started:.1f} s ({key})")
    return _loaded[key]


def load_for_timing(run: Run, **options: Any) -> LLM:
    """The whole model, with a cache that leaves room for Transformers beside it."""
    return load(run, "whole", kv_cache_tokens=run.sizes.cache_tokens, **options)


def release() -> None:
    _loaded.clear()
    free_unused_memory()


def free_unused_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def random_prompts(run: Run, batch: Batch, seed: int | None = None) -> Prompts:
    return np.random.default_rng(seed).integers(3, run.sizes.settings["vocab_size"], batch).tolist()


def generate(llm: LLM, prompts: Prompts, count: int, **settings: Any) -> None:
    """Generates exactly `count` tokens for each prompt, so that no failure passes for speed."""
    params = SamplingParams(**{"temperature": 0} | settings, max_tokens=count, ignore_eos=True)
    for output in llm.generate(prompts, params, progress=False):
        (answer,) = output.outputs
        if len(answer.token_ids) != count:
            raise RuntimeError(f"an answer ended early: {answer.stop_reason}")
