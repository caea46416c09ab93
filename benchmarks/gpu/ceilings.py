"""What this GPU can do at best, and the least work that a load needs."""

import time
from collections.abc import Callable
from statistics import median

import torch

from benchmarks.gpu.engines import DEVICE, free_unused_memory, release
from benchmarks.gpu.run import Run
from benchmarks.gpu.sizes import Batch

_LAYER_BYTES = {"bf16": 2, "int8": 1, "int4": 35 / 64}
"""For each weight in a layer."""


def measure_ceilings(run: Run) -> None:
    """Notes bytes and FLOPs a second among the run's figures, unless an earlier stage has."""
    if "bandwidth" in run.figures:
        return
    release()
    copy, read = _bandwidths(run.sizes.copy_bytes)
    peak, sustained = _matrix_rates(run.sizes.matrix_side)
    free_unused_memory()
    run.figures |= {"bandwidth": max(copy, read), "peak": peak}
    name = torch.cuda.get_device_name() if DEVICE == "cuda" else "No GPU"
    run.say(
        f"{name}, PyTorch {torch.__version__}: a copy moves {copy / 1e9:,.0f} GB/s and a sum reads "
        f"{read / 1e9:,.0f}; a bf16 product runs at {peak / 1e12:,.0f} TFLOP/s, and at "
        f"{sustained / 1e12:,.0f} when sustained. Shares are of the higher figures."
    )


def decode_bytes(run: Run, batch: Batch, weights: str) -> float:
    """What a step must read, on average over an answer: the layers, the head, and the keys and values."""
    shape = _Shape(run)
    head = shape.head * max(_LAYER_BYTES[weights], 1)
    cached = batch.sequences * (batch.tokens + run.sizes.steps / 2)
    in_layer = (shape.qkv + shape.after_attention) * _LAYER_BYTES[weights] + 2 * cached * shape.kv_width
    return shape.layers * in_layer + head


def prefill_flops(run: Run, batch: Batch) -> float:
    """Attention is causal. Past the last layer's keys and values, only a prompt's last token counts."""
    shape = _Shape(run)
    attention = 2 * shape.hidden * batch.tokens  # For the last token. The average one has half.
    full_layer = batch.tokens * (shape.qkv + attention / 2 + shape.after_attention)
    last_layer = batch.tokens * shape.qkv + attention + shape.after_attention
    return 2 * batch.sequences * ((shape.layers - 1) * full_layer + last_layer + shape.head)


class _Shape:
    """A Llama's widths, and its weights: those of one layer, and of the head."""

    def __init__(self, run: Run) -> None:
        settings = run.sizes.settings
        self.layers = settings["num_hidden_layers"]
        self.hidden = settings["hidden_size"]
        self.kv_width = 2 * self.hidden * settings["num_key_value_heads"] // settings["num_attention_heads"]
        self.qkv = self.hidden * (self.hidden + self.kv_width)
        self.after_attention = self.hidden * (self.hidden + 3 * settings["intermediate_size"])
        self.head = self.hidden * settings["vocab_size"]


def _bandwidths(size: int) -> tuple[float, float]:
    """Of a copy, counting what it reads and what it writes, and of a sum."""
    source = torch.rand(size // 4, device=DEVICE)
    target = torch.empty_like(source)
    return 2 * size / _seconds(lambda: target.copy_(source), 4), size / _seconds(source.sum, 8)


def _matrix_rates(side: int) -> tuple[float, float]:
    """In a burst, and once the clock has dropped to the power limit. Zeros would draw less power."""
    left, right = torch.randn(2, side, side, device=DEVICE, dtype=torch.bfloat16)
    flops = 2 * side**3
    return flops / _seconds(lambda: left @ right.T, 4), flops / _seconds(lambda: left @ right.T, 100)


def _seconds(work: Callable[[], object], repeats: int) -> float:
    """For one call. The median leaves out the first round, which warms up."""
    times = []
    for _ in range(5):
        _synchronize()
        started = time.perf_counter()
        for _ in range(repeats):
            work()
        _synchronize()
        times.append((time.perf_counter() - started) / repeats)
    return median(times)


def _synchronize() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
