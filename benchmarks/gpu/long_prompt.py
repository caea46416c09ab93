"""A prompt near the model's limit fits in memory, with the default size of cache and of step."""

import time

import torch

from benchmarks.gpu import engines
from benchmarks.gpu.ceilings import decode_bytes, measure_ceilings, prefill_flops
from benchmarks.gpu.run import Run
from benchmarks.gpu.sizes import Batch
from elinvar import LLM, SamplingParams
from elinvar.request.events import Event


def check_long_prompt(run: Run) -> None:
    measure_ceilings(run)
    llm = engines.load(run, "whole", max_model_len=run.sizes.settings["max_position_embeddings"])
    batch = Batch(1, run.sizes.long_prompt)
    (prompt,) = engines.random_prompts(run, batch)
    # Both are 0 without a GPU.
    held = torch.cuda.memory_reserved()
    if engines.DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()

    events, times = _stream(run, llm, prompt)
    peak = torch.cuda.max_memory_reserved()
    run.check(
        events[-1].finish_reason == "length",
        f"{batch.tokens:,} tokens are answered (to {events[-1].stop_reason}) in {peak / 1e9:.1f} GB, "
        f"of which {(peak - held) / 1e9:.2f} GB were taken after start-up",
    )
    rate = prefill_flops(run, batch) / times[0]
    run.say(
        f"Prefill: {times[0]:.1f} s, {batch.tokens / times[0]:,.0f} tokens/s, {rate / 1e12:,.0f} TFLOP/s, "
        f"{rate / run.figures['peak']:.1%} of the bf16 peak"
    )

    again, times = _stream(run, llm, prompt)
    step = (times[-1] - times[0]) / run.sizes.steps
    rate = decode_bytes(run, batch, "bf16") / step
    run.say(
        f"Decode: {1 / step:,.1f} tokens/s, {1e3 * step:.2f} ms a step, {rate / 1e9:,.0f} GB/s, "
        f"{rate / run.figures['bandwidth']:.1%} of bandwidth"
    )
    run.check(
        again[0].cached_tokens > 0 and [each.logprob for each in again] == [each.logprob for each in events],
        f"the answer has the same bits with {again[0].cached_tokens:,} tokens from the prefix cache",
    )


def _stream(run: Run, llm: LLM, prompt: list[int]) -> tuple[list[Event], list[float]]:
    """The answer's events, and the seconds until each."""
    params = SamplingParams(temperature=0, max_tokens=1 + run.sizes.steps, ignore_eos=True, logprobs=1)
    events, times = [], []
    started = time.perf_counter()
    for event in llm.stream(prompt, params):
        events.append(event)
        times.append(time.perf_counter() - started)
    return events, times
