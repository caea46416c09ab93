"""Times the linear and attention kernels alone, beside the machine's limits.

python -m benchmarks.kernels [linear] [attention]
"""

import statistics
import sys
import time

import ml_dtypes
import numpy as np

from benchmarks.machine import THREADS, measure_limits
from elinvar.backend.base import (
    BLOCK_SIZE,
    Attention,
    CacheShape,
    KvDtype,
    Ops,
    Program,
    Quantization,
    Rows,
    Span,
)
from elinvar.backend.cpu import CpuBackend

# SmolLM2-360M's sizes, with enough layers that no cache holds them.
HIDDEN = 960
INNER = 2560
LAYERS = 32
HEADS = 15
KV_HEADS = 5
HEAD_DIM = 64


def seconds(program: Program, spans: list[Span]) -> float:
    times: list[float] = []
    while len(times) < 5 or sum(times) < 0.4:
        started = time.perf_counter()
        program.step(spans, ())
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def random(*shape: int) -> np.ndarray:
    return (np.random.default_rng(0).standard_normal(shape, np.float32) / 32).astype(ml_dtypes.bfloat16)


def time_linear(quantization: Quantization) -> None:
    backend = CpuBackend(THREADS)
    table = backend.pack([random(1, HIDDEN)], "none")
    up = random(INNER, HIDDEN)
    down = random(HIDDEN, INNER)
    layers = [
        (backend.pack([up, up], quantization, gated=True), backend.pack([down], quantization))
        for _ in range(LAYERS)
    ]

    def forward(ops: Ops) -> Rows:
        x = first = ops.embed(table)
        for gate_up, out in layers:
            x = ops.linear(ops.linear(x, gate_up, activation="silu"), out, residual=first)
        return x

    program = backend.compile(forward, [], [])
    size = sum(matrix.data.size for layer in layers for matrix in layer)
    for rows in (1, 4, 8, 16, 32, 96, 384):
        taken = seconds(program, [Span([0] * rows, 0, 0, [])])
        report(
            f"linear {quantization}, {rows} rows", size / taken, rows * LAYERS * 3 * INNER * HIDDEN / taken
        )


def time_attention(kv_dtype: KvDtype) -> None:
    backend = CpuBackend(THREADS)
    shape = CacheShape(kv_dtype, LAYERS, KV_HEADS, HEAD_DIM)
    table = backend.pack([random(1, (HEADS + 2 * KV_HEADS) * HEAD_DIM)], "none")

    def forward(ops: Ops) -> Rows:
        qkv = ops.embed(table)
        angles = ops.rotary_angles(np.ones(HEAD_DIM // 2, np.float32), 1)
        mixed = [ops.attention(qkv, angles, Attention(0, layer, HEADS, 0.125)) for layer in range(LAYERS)]
        return mixed[-1]

    program = backend.compile(forward, [shape], [256])
    program.pools[0][:] = 0  # Untouched memory would all be one page.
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
        size = seen / BLOCK_SIZE * backend.block_bytes(shape)
        products = seen * tokens * LAYERS * HEADS * 2 * HEAD_DIM
        report(
            f"attention {kv_dtype}, {sequences} x {tokens} tokens after {context}",
            size / taken,
            products / taken,
        )


def report(name: str, bytes_rate: float, product_rate: float) -> None:
    print(f"{name:<46}{bytes_rate / 1e9:6.1f} GB/s {product_rate / 1e9:7.0f} G multiply-adds/s", flush=True)


def main(kinds: list[str]) -> None:
    print(f"{CpuBackend(THREADS).description}: {measure_limits()}")
    if "linear" in kinds:
        for quantization in ("int8", "int4", "none"):
            time_linear(quantization)
    if "attention" in kinds:
        for kv_dtype in ("f16", "int8"):
            time_attention(kv_dtype)


if __name__ == "__main__":
    main(sys.argv[1:] or ["linear", "attention"])
