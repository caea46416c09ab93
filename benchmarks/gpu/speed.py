"""Decode and prefill speed, timed around whole calls of an engine's public API."""

import time
from collections.abc import Callable
from functools import partial
from statistics import median

from benchmarks.gpu import engines
from benchmarks.gpu.ceilings import decode_bytes, measure_ceilings, prefill_flops
from benchmarks.gpu.run import Run
from benchmarks.gpu.sizes import Batch

Generate = Callable[[engines.Prompts, int], object]
"""Adds so many tokens to each prompt, and returns when they are on the host."""


def measure_bf16(run: Run) -> None:
    measure_ceilings(run)
    generate = partial(engines.generate, engines.load_for_timing(run))
    one, many, *others = run.sizes.decodes
    measure_decode(run, "Elinvar", generate, one)
    for batch in run.sizes.prefills:
        measure_prefill(run, "Elinvar", generate, batch)
    for batch in (many, *others):
        measure_decode(run, "Elinvar", generate, batch)
    for batch in (one, many):
        measure_decode(run, "Elinvar with top-p", partial(generate, temperature=0.8, top_p=0.95), batch)


def measure_int8(run: Run) -> None:
    _measure_quantized(run, "int8")


def measure_int4(run: Run) -> None:
    _measure_quantized(run, "int4")


def _measure_quantized(run: Run, weights: str) -> None:
    measure_ceilings(run)
    generate = partial(engines.generate, engines.load_for_timing(run, quantization=weights))
    for batch in run.sizes.decodes[:2]:
        measure_decode(run, "Elinvar", generate, batch, weights)
    measure_prefill(run, "Elinvar", generate, run.sizes.prefills[0], weights)


def measure_decode(run: Run, engine: str, generate: Generate, batch: Batch, weights: str = "bf16") -> None:
    """Times a long answer less an answer of one token, which leaves out prefill, cached or not."""
    prompts, steps = engines.random_prompts(run, batch), run.sizes.steps
    generate(prompts, 3)
    step = median(
        (seconds(generate, prompts, 1 + steps) - seconds(generate, prompts, 1)) / steps
        for _ in range(run.sizes.rounds)
    )
    rate = decode_bytes(run, batch, weights) / step
    run.say(
        f"{engine}, {weights}, decode after {batch}: {batch.sequences / step:,.1f} tokens/s, "
        f"{1e3 * step:.2f} ms a step, {rate / 1e9:,.0f} GB/s, "
        f"{rate / run.figures['bandwidth']:.1%} of bandwidth"
        + _compare(run, engine, f"{weights} decode {batch}", step)
    )


def measure_prefill(run: Run, engine: str, generate: Generate, batch: Batch, weights: str = "bf16") -> None:
    """Times new prompts up to their first token. The first round warms up."""
    times = [seconds(generate, engines.random_prompts(run, batch), 1) for _ in range(1 + run.sizes.rounds)]
    taken = median(times[1:])
    rate = prefill_flops(run, batch) / taken
    run.say(
        f"{engine}, {weights}, prefill of {batch}: {batch.sequences * batch.tokens / taken:,.0f} tokens/s, "
        f"{1e3 * taken:.1f} ms, {rate / 1e12:,.0f} TFLOP/s, {rate / run.figures['peak']:.1%} of the bf16 peak"
        + _compare(run, engine, f"{weights} prefill {batch}", taken)
    )


def seconds(generate: Generate, prompts: engines.Prompts, count: int) -> float:
    started = time.perf_counter()
    generate(prompts, count)
    return time.perf_counter() - started


def _compare(run: Run, engine: str, load: str, taken: float) -> str:
    """Notes Elinvar's time for a load, or says how a peer's compares with it."""
    if engine == "Elinvar":
        run.figures[load] = taken
    if engine.startswith("Elinvar") or load not in run.figures:
        return ""
    return f"; Elinvar is {taken / run.figures[load]:.2f}× as fast"
