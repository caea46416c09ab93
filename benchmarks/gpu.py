"""Decode speed on a GPU, beside Transformers and, if it is installed, vLLM's batch-invariant mode.

python -m benchmarks.gpu [--tiny]

It needs no network, and writes a random checkpoint of Llama 3 8B's shape (16 GB). With --tiny it
only checks itself, on a small model, and also runs in Triton's interpreter.
"""

import argparse
import importlib.util
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import median

import torch

from benchmarks.machine import work_path
from benchmarks.random_model import random_prompts, write_random_model
from benchmarks.shapes import LLAMA_3_8B
from elinvar.checkpoint.folder import ModelFolder
from elinvar.model.loading.loader import read_decoder

Generate = Callable[[list[list[int]], int], object]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TINY = LLAMA_3_8B | {
    "hidden_size": 64,
    "intermediate_size": 64,
    "vocab_size": 320,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
CONTEXT = 512


def elinvar(folder: str, quantization: str = "none") -> Generate:
    from elinvar import LLM, SamplingParams

    llm = LLM(
        folder, device="cuda", quantization=quantization, max_model_len=CONTEXT, max_num_batched_tokens=8192
    )
    return lambda prompts, count: llm.generate(
        prompts, SamplingParams(temperature=0, max_tokens=count, ignore_eos=True), progress=False
    )


def transformers(folder: str) -> Generate:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(DEVICE)
    return lambda prompts, count: model.generate(
        torch.tensor(prompts, device=DEVICE), do_sample=False, min_new_tokens=count, max_new_tokens=count
    ).cpu()


def vllm(folder: str) -> Generate:
    os.environ |= {"VLLM_BATCH_INVARIANT": "1", "VLLM_NO_USAGE_STATS": "1"}
    from vllm import LLM, SamplingParams

    llm = LLM(folder, max_model_len=CONTEXT, skip_tokenizer_init=True)
    return lambda prompts, count: llm.generate(
        [{"prompt_token_ids": prompt} for prompt in prompts],
        SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, detokenize=False),
        use_tqdm=False,
    )


def decode_rates(
    start: Callable[..., Generate], arguments: tuple, batches: tuple[int, ...], length: int
) -> list[float]:
    """Tokens a second, without the time of prefill. The first round warms up."""
    generate = start(*arguments)

    def seconds(batch: int, count: int) -> float:
        prompts = random_prompts(batch, length, 64)
        started = time.perf_counter()
        generate(prompts, count)
        return time.perf_counter() - started

    rounds = [
        [batch * length / (seconds(batch, 1 + length) - seconds(batch, 1)) for batch in batches]
        for _ in range(4)
    ]
    return [median(rates) for rates in zip(*rounds[1:], strict=True)]


def bandwidth() -> float:
    """Bytes a second that a plain reduction reads."""
    data = torch.ones(1 << (30 if DEVICE == "cuda" else 24), device=DEVICE)
    times = []
    for _ in range(10):
        started = time.perf_counter()
        data.sum().item()
        times.append(time.perf_counter() - started)
    return data.nbytes / min(times)


def alone(function: Callable, *arguments: object) -> object:
    """Calls a function in a process of its own, which gives all the GPU's memory back."""
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true")
    tiny = parser.parse_args().tiny
    os.environ["HF_HUB_OFFLINE"] = "1"
    folder = str(
        write_random_model(work_path("tiny" if tiny else "llama-3-8b-shape"), TINY if tiny else LLAMA_3_8B)
    )
    decoder = read_decoder(ModelFolder(Path(folder)))
    batches = (1, 2) if tiny else (1, 64)
    length = 4 if tiny else 128
    head = decoder.vocab_size * decoder.hidden_size
    # Each with how to start it, and the bytes of weights that a decode step reads.
    contestants = {
        "Elinvar bf16": (elinvar, (folder,), 2 * (decoder.layer_parameters + head)),
        "Elinvar int8": (elinvar, (folder, "int8"), decoder.layer_parameters + head),
        "Elinvar int4": (elinvar, (folder, "int4"), decoder.layer_parameters * 35 // 64 + head),
        "Transformers bf16": (transformers, (folder,), 2 * (decoder.layer_parameters + head)),
    }
    if importlib.util.find_spec("vllm"):
        contestants["vLLM bf16, batch-invariant"] = (vllm, (folder,), 2 * (decoder.layer_parameters + head))
    limit = alone(bandwidth)
    print(
        f"{torch.cuda.get_device_name() if DEVICE == 'cuda' else 'No GPU'}: reads {limit / 1e9:,.0f} GB/s\n"
    )
    print(f"| Engine | Batch {batches[0]} | Share of bandwidth | Batch {batches[1]} |\n|---|---|---|---|")
    for name, (start, arguments, size) in contestants.items():
        one, many = alone(decode_rates, start, arguments, batches, length)
        print(f"| {name} | {one:,.1f} | {one * size / limit:.0%} | {many:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
