"""Loads a checkpoint of Llama 2 7B's shape as int8, and decodes a batch of 32. It writes 13.5 GB.

python -m benchmarks.large_model
"""

import resource
import subprocess
import sys
import time

from benchmarks.machine import work_path
from benchmarks.random_model import random_prompts, write_random_model
from benchmarks.shapes import LLAMA_2_7B
from elinvar import LLM, SamplingParams

BATCH, TOKENS = 32, 17


def measure(folder: str) -> None:
    started = time.perf_counter()
    llm = LLM(folder, quantization="int8", kv_cache_dtype="int8", max_num_seqs=BATCH)
    print(f"loaded in {time.perf_counter() - started:.0f} s")
    prompts, seconds = random_prompts(BATCH, 8, LLAMA_2_7B["vocab_size"]), []
    for count in (1, TOKENS):
        params, started = (
            SamplingParams(temperature=0, seed=0, max_tokens=count, ignore_eos=True, logprobs=0),
            time.perf_counter(),
        )
        outputs = llm.generate(prompts, params)
        seconds.append(time.perf_counter() - started)
    assert all(len(output.outputs[0].token_ids) == TOKENS for output in outputs)
    assert outputs[-1] == llm.generate(prompts[-1], params)[0]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(
        f"batch {BATCH}: {BATCH * (TOKENS - 1) / (seconds[1] - seconds[0]):.1f} tokens/s; peak memory "
        f"{peak / 1e9:.1f} GB"
    )


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(sys.argv[1])
    else:
        # In a process of its own, whose peak does not include writing the checkpoint.
        subprocess.run(
            [
                sys.executable,
                "-m",
                __spec__.name,
                write_random_model(work_path("llama-2-7b-shape"), LLAMA_2_7B),
            ],
            check=True,
        )
