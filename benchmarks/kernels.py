"""Times the main kernels alone, beside the machine's limits.

python -m benchmarks.kernels [linear] [blocks] [attention] [long] [experts] [recurrent]
"""

import itertools
import statistics
import sys
import time
from collections.abc import Callable, Iterator

import gguf
import ml_dtypes
import numpy as np

from benchmarks.machine import THREADS, Limits, measure_limits
from elinvar.backend.base import (
    BLOCK_SIZE,
    Attention,
    CacheShape,
    CacheSlot,
    Ops,
    PackedMatrix,
    Program,
    Rows,
    Span,
    StateShape,
)
from elinvar.backend.cpu import CpuBackend
from elinvar.checkpoint import quantized

# SmolLM2-360M's sizes, with enough layers that no cache holds them.
HIDDEN = 960
INNER = 2560
LAYERS = 32
HEADS = 15
KV_HEADS = 5
HEAD_DIM = 64
BLOCK_TYPES = ("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS", "Q5_0", "Q8_0", "Q4_0")
ATTENTION_RECIPES = {"f16 KV": ("f16", False), "int8 KV": ("int8", False), "int8 products": ("int8", True)}
# Those of the exponential in csrc/kernels/math.h, and one more.
_SILU_PRODUCTS = 11


def seconds(program: Program, *batches: list[Span]) -> float:
    """The median time of a step, with the batches in turn."""
    return median_seconds(program, itertools.cycle(batches))


def seconds_continuing(program: Program, sequences: int, tokens: int) -> float:
    """As `seconds`, for recurrent state, which each step must take up where the last one left it."""
    batches = (
        [Span([0] * tokens, position, 0, [[block, block]]) for block in range(sequences)]
        for position in itertools.count(0, tokens)
    )
    return median_seconds(program, batches)


def median_seconds(program: Program, batches: Iterator[list[Span]]) -> float:
    times: list[float] = []
    while len(times) < 5 or sum(times) < 0.4:
        spans = next(batches)
        started = time.perf_counter()
        program.step(spans, ())
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def random(*shape: int) -> np.ndarray:
    return (np.random.default_rng(0).standard_normal(shape, np.float32) / 32).astype(ml_dtypes.bfloat16)


def packed(backend: CpuBackend, format: str, outputs: int, inputs: int, gated: bool) -> PackedMatrix:
    """`format` is a recipe or one of GGUF's types, whose speed does not depend on the values."""
    parts = 2 if gated else 1
    if format in ("none", "int8", "int4"):
        return backend.pack([random(outputs, inputs)] * parts, format, gated)
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[format]]
    data = np.full((outputs, inputs // weights * size), 9, np.uint8)
    return backend.pack([data.view(quantized.block_dtype(format, weights, size))] * parts, "none", gated)


def time_linear(limits: Limits, format: str, hidden: int = HIDDEN, counts=(1, 4, 8, 16, 32, 96, 384)) -> None:
    backend = CpuBackend(THREADS)
    table = backend.pack([random(1, hidden)], "none")
    layers = [
        (packed(backend, format, INNER, hidden, True), packed(backend, format, hidden, INNER, False))
        for _ in range(LAYERS)
    ]

    def forward(ops: Ops) -> Rows:
        x = first = ops.embed(table)
        for gate_up, out in layers:
            x = ops.linear(ops.linear(x, gate_up, activation="silu"), out, residual=first)
        return x

    program = backend.compile(forward, [], [])
    size = sum(matrix.data.size for layer in layers for matrix in layer)
    for rows in counts:
        taken = seconds(program, [Span([0] * rows, 0, 0, [])])
        products = rows * LAYERS * 3 * INNER * hidden
        peak = limits.float_products if format == "none" else limits.int8_products
        report(f"linear {format}, {rows} rows", taken, (size, limits.bytes), (products, peak))


def attention_program(recipe: str, layers: int, blocks: int) -> tuple[Program, int]:
    """Also returns the bytes of a block."""
    backend = CpuBackend(THREADS)
    kv_dtype, is_integer = ATTENTION_RECIPES[recipe]
    shape = CacheShape(kv_dtype, LAYERS, KV_HEADS, HEAD_DIM)
    table = backend.pack([random(1, (HEADS + 2 * KV_HEADS) * HEAD_DIM)], "none")

    def forward(ops: Ops) -> Rows:
        qkv = ops.embed(table)
        angles = ops.rotary_angles(np.ones(HEAD_DIM // 2, np.float32), 1)
        layer = Attention(0, 0, HEADS, 0.125, integer=is_integer)
        mixed = [ops.attention(qkv, angles, layer._replace(layer=index)) for index in range(layers)]
        return mixed[-1]

    program = backend.compile(forward, [shape], [blocks])
    program.pools[0][:] = 0  # Untouched memory would all be one page.
    return program, backend.block_bytes(shape)


def time_long_attention(recipe: str) -> None:
    """A chunk's cost for each position that it attends to. The two lengths take turns."""
    layers = 8
    tokens = 128
    contexts = (4000, 32000)
    table = list(range((max(contexts) + tokens) // BLOCK_SIZE + 1))
    program, _ = attention_program(recipe, layers, len(table))

    def nanoseconds(context: int) -> float:
        taken = seconds(program, [Span([0] * tokens, context, 0, [table])])
        return 1e9 * taken / (tokens * (context + tokens / 2) * layers * HEADS)

    rounds = [[nanoseconds(context) for context in contexts] for _ in range(5)]
    short, long = map(statistics.median, zip(*rounds, strict=True))
    ratio = statistics.median(second / first for first, second in rounds)
    print(f"attention {recipe}: {short:.2f} ns a position at 4,000, {long:.2f} at 32,000; ratio {ratio:.2f}")


def time_attention(limits: Limits, recipe: str) -> None:
    program, block_bytes = attention_program(recipe, LAYERS, 256)
    peak = limits.int8_products if ATTENTION_RECIPES[recipe][1] else limits.float_products
    for sequences, tokens, context in (
        (1, 1, 8000),
        (32, 1, 200),
        (1, 128, 0),
        (1, 128, 512),
        (1, 128, 4000),
    ):
        blocks = (context + tokens) // BLOCK_SIZE + 1
        spans = [
            Span([0] * tokens, context, 0, [list(range(i * blocks, (i + 1) * blocks))])
            for i in range(sequences)
        ]
        taken = seconds(program, spans)
        seen = sequences * (context + tokens / 2)
        size = seen / BLOCK_SIZE * block_bytes
        products = seen * tokens * LAYERS * HEADS * 2 * HEAD_DIM
        name = f"attention {recipe}, {sequences} x {tokens} tokens after {context}"
        report(name, taken, (size, limits.bytes), (products, peak))


def time_experts(limits: Limits, model: str, experts: int, top_k: int, inner: int) -> None:
    """Int8 experts with a hidden size of 2,048. Each token's are drawn evenly."""
    hidden = 2048
    most_rows = 512
    backend = CpuBackend(THREADS)
    table = backend.pack([random(most_rows, hidden)], "none")
    scores = np.random.default_rng(0).standard_normal((2, most_rows, experts), np.float32)
    up = random(inner, hidden)
    down = random(hidden, inner)
    layers = [
        (
            backend.pack([own_scores], "none"),
            [backend.pack([up, up], "int8", gated=True) for _ in range(experts)],
            [backend.pack([down], "int8") for _ in range(experts)],
        )
        for own_scores in scores
    ]

    def forward(ops: Ops) -> Rows:
        x = first = ops.embed(table)
        for own_scores, gate_ups, downs in layers:
            routes = ops.route(ops.embed(own_scores), top_k, normalized=True)
            gated = ops.expert_linear(x, routes, gate_ups, "silu")
            x = ops.mix_experts(ops.expert_linear(gated, routes, downs), routes, first)
        return x

    program = backend.compile(forward, [], [])
    weights = 3 * inner * hidden
    for rows in (1, 16, 128, most_rows):
        # Each step has other tokens, or a few experts would stay in the processor's cache.
        batches = np.arange(most_rows).reshape(-1, rows)
        taken = seconds(program, *([Span(tokens.tolist(), 0, 0, [])] for tokens in batches))
        chosen = np.argsort(-scores)[..., :top_k]
        used = statistics.mean(sum(len(np.unique(layer[tokens])) for layer in chosen) for tokens in batches)
        products = len(layers) * rows * top_k * weights
        name = f"experts of {model}, {rows} rows"
        report(name, taken, (used * weights, limits.bytes), (products, limits.int8_products))


def time_recurrent(limits: Limits) -> None:
    """Qwen3.5-0.8B's delta rule and convolution, and the scan of Granite 4.0 H Micro."""
    rates = np.full(64, -0.1, np.float32)
    taps = random(6144, 4).astype(np.float32)
    time_state(
        limits,
        "delta rule",
        StateShape(18, 1, 2, heads=16, key_dim=128, value_dim=128),
        lambda ops, x, slot: ops.delta_rule(x, x, slot, 16, rates[:16], rates[:16]),
        width=6144,
        products=4 * 16 * 128 * 128,
    )
    time_state(
        limits,
        "selective scan",
        StateShape(18, 1, 2, heads=64, key_dim=128, value_dim=64),
        lambda ops, x, slot: ops.selective_scan(x, x, slot, 1, rates, rates, rates),
        width=4352,
        products=3 * 64 * 128 * 64,
    )
    time_state(
        limits,
        "convolution",
        StateShape(18, 6144, 4, heads=0, key_dim=0, value_dim=0),
        lambda ops, x, slot: ops.causal_conv(x, slot, taps, None, "silu"),
        width=6144,
        products=(4 + _SILU_PRODUCTS) * 6144,
    )


def time_state(
    limits: Limits,
    kind: str,
    shape: StateShape,
    layer: Callable[[Ops, Rows, CacheSlot], Rows],
    width: int,
    products: int,
) -> None:
    """`products` are one token's multiplications in one layer. The bytes are the state's, counted once."""
    backend = CpuBackend(THREADS)
    table = backend.pack([random(1, width)], "none")

    def forward(ops: Ops) -> Rows:
        x = ops.embed(table)
        results = [layer(ops, x, CacheSlot(0, index)) for index in range(shape.layers)]
        return results[-1]

    for sequences, tokens in ((1, 1), (16, 1), (1, 256)):
        program = backend.compile(forward, [shape], [sequences])
        taken = seconds_continuing(program, sequences, tokens)
        size = sequences * backend.block_bytes(shape)
        total = sequences * tokens * shape.layers * products
        name = f"{kind}, {sequences} x {tokens} tokens"
        report(name, taken, (size, limits.bytes), (total, limits.float_products))


def report(name: str, taken: float, reads: tuple[float, float], products: tuple[float, float]) -> None:
    """Each pair is an amount and the machine's rate for it. The slower of the two sets the limit."""
    share = max(amount / rate for amount, rate in (reads, products)) / taken
    rates = f"{reads[0] / taken / 1e9:6.1f} GB/s {products[0] / taken / 1e9:7.0f} G multiply-adds/s"
    print(f"{name:<46}{rates} {share:6.0%} of the limit", flush=True)


def main(kinds: list[str]) -> None:
    limits = measure_limits()
    print(f"{CpuBackend(THREADS).description}: {limits}")
    if "linear" in kinds:
        for quantization in ("int8", "int4", "none"):
            time_linear(limits, quantization)
    if "blocks" in kinds:
        for kind in BLOCK_TYPES:
            time_linear(limits, kind, hidden=2048, counts=(1, 16, 384))
    for recipe in ATTENTION_RECIPES:
        if "attention" in kinds:
            time_attention(limits, recipe)
        if "long" in kinds:
            time_long_attention(recipe)
    if "experts" in kinds:
        time_experts(limits, "LFM2-8B-A1B", experts=32, top_k=4, inner=1792)
        time_experts(limits, "Qwen3.5-35B-A3B", experts=256, top_k=8, inner=512)
    if "recurrent" in kinds:
        time_recurrent(limits)


if __name__ == "__main__":
    main(sys.argv[1:] or ["linear", "blocks", "attention", "long", "experts", "recurrent"])
