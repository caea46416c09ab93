"""Measures the host's time for a decode step on the CUDA back end. It needs no GPU.

python -m benchmarks.host

The real engine and back end run, but no kernel does, and replaying a graph takes no time. Random tokens
stand in for the sampler's. The figures are the thread's CPU time, so they leave out the driver's calls.
"""

import argparse
import gc
import json
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from numpy.typing import NDArray

from benchmarks.random_model import random_prompts, write_random_model
from elinvar import LLM, SamplingParams
from elinvar.backend.base import BLOCK_SIZE
from elinvar.engine.scheduling.scheduler import largest_step

VOCABULARY = 150_000
# Qwen3 has 151,936 rows of logits and 151,669 tokens.
TEXTLESS = 267
# A text of some thousands of tokens uses about so many different ones.
COMMON_TOKENS = 5000
SETTINGS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "top-p": {"temperature": 0.7, "top_p": 0.9},
    # Its sample requests are built anew at every step, as all are in a step after a sequence has ended.
    "top-p, min_tokens": {"temperature": 0.7, "top_p": 0.9, "min_tokens": 10_000},
}
# The host's time depends on no other size, since a graph launches all layers at once.
CONFIG = {
    "model_type": "llama",
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "max_position_embeddings": 32768,
    "tie_word_embeddings": True,
}


class Stopwatch:
    """Adds up the time in some functions."""

    def __init__(self) -> None:
        self.seconds = 0.0

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any) -> Any:
            started = time.thread_time()
            result = function(*arguments)
            self.seconds += time.thread_time() - started
            return result

        return timed


@contextmanager
def without_kernels() -> Iterator[None]:
    with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
        from elinvar.backend.cuda import cuda_graphs, launching, program, sampler

        common = np.random.default_rng(0).integers(3, VOCABULARY - TEXTLESS, COMMON_TOKENS)
        sample = sampler.sample
        calls = 0

        def sample_at_random(logits: Any, *encoded: Any) -> Any:
            nonlocal calls
            calls += 1
            words = sample(logits, *encoded)
            count = logits.count
            first = calls * 97 % (COMMON_TOKENS - count)
            words.numpy()[:count] = common[first : first + count]
            return words

        with (
            mock.patch.object(launching, "launch", lambda *arguments, **constants: None),
            mock.patch.object(cuda_graphs, "capture", lambda works: [lambda: None] * len(works)),
            mock.patch.object(program, "eager_shapes", lambda capacity: []),
            mock.patch.object(sampler, "sample", sample_at_random),
            # On a GPU this comes from PyTorch's cache. Here it would be mapped anew at every step.
            mock.patch.object(sampler, "scratch_bytes", lambda count, vocabulary: 0),
        ):
            yield


def drop_last_tokens(folder: Path, count: int) -> None:
    path = folder / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    pieces = tokenizer["model"]["vocab"].items()
    tokenizer["model"]["vocab"] = {piece: token for piece, token in pieces if token < VOCABULARY - count}
    path.write_text(json.dumps(tokenizer))


def load(folder: Path, sequences: int, context: int) -> LLM:
    tokens = max(sequences * (context + 2 * BLOCK_SIZE), 32768)
    llm = LLM(
        folder, device="cuda", max_num_seqs=sequences, max_num_batched_tokens=8192, kv_cache_tokens=tokens
    )
    llm._engine.program.warm_up(largest_step(llm._options, context))  # type: ignore[attr-defined]
    gc.freeze()  # As a worker does.
    return llm


def measure(llm: LLM, settings: dict[str, Any], prompt_tokens: int, steps: int) -> NDArray[np.float64]:
    """Each step's milliseconds in the back end and in the engine, as `[steps, 2]`."""
    engine: Any = llm._engine
    sequences = llm._options.max_num_seqs
    params = SamplingParams(**settings, ignore_eos=True, max_tokens=10_000)
    # Lengths differ, so that sequences reach the ends of their blocks in different steps.
    prompts = random_prompts(sequences, prompt_tokens, VOCABULARY - TEXTLESS)
    prompts = [prompt[index % BLOCK_SIZE :] for index, prompt in enumerate(prompts)]
    for request_id, request in enumerate(llm._input_processor.completions(prompts, params)):
        engine.add(request_id, request, request_id)
    while len(engine.step()) < sequences:
        pass
    program = engine.program
    backend = Stopwatch()
    whole = Stopwatch()
    step = whole.around(engine.step)
    times = []
    timed = {name: backend.around(getattr(program, name)) for name in ("launch", "collect", "collect_again")}
    with mock.patch.multiple(program, **timed):
        for _ in range(steps):
            backend.seconds = whole.seconds = 0
            if len(step()) != sequences:
                raise RuntimeError("a step did not decode every sequence")
            times.append((backend.seconds, whole.seconds - backend.seconds))
    for request_id in range(sequences):
        engine.cancel(request_id)
    return 1000 * np.array(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sequences", type=int, default=256)
    parser.add_argument("--prompt-tokens", type=int, default=1000)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=8)
    flags = parser.parse_args()
    print("| Sampling | Textless ids | Back end, ms | Engine, ms | Median step, ms | Slowest round, ms |")
    print("|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as temporary, without_kernels():
        folder = write_random_model(Path(temporary), CONFIG)
        for textless in (0, TEXTLESS):
            drop_last_tokens(folder, textless)
            llm = load(folder, flags.sequences, flags.prompt_tokens + flags.steps + 64)
            # The settings take turns, so that a slow spell of the machine falls on all of them.
            rounds = [
                [measure(llm, settings, flags.prompt_tokens, flags.steps) for settings in SETTINGS.values()]
                for _ in range(flags.rounds)
            ]
            for name, times in zip(SETTINGS, np.swapaxes(rounds, 0, 1), strict=True):
                totals = times.sum(2)  # [rounds, steps]
                figures = [*np.median(times, (0, 1)), np.median(totals), np.median(totals, 1).max()]
                print(f"| {name} | {textless} |", " | ".join(f"{each:.2f}" for each in figures), "|")
            gc.unfreeze()


if __name__ == "__main__":
    main()
