"""Recurrent layers, as launches of kernels/convolution.py and kernels/recurrence.py, and their gated norm."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from triton import next_power_of_2

from elinvar.backend.base import Floats
from elinvar.backend.cuda import launching
from elinvar.backend.cuda.kernels import convolution, recurrence
from elinvar.backend.cuda.kernels.math import inverse_rms, times_sigmoid
from elinvar.backend.cuda.kernels.primitives import wait_for_inputs
from elinvar.backend.cuda.launching import cdiv
from elinvar.backend.cuda.state import StatePool
from elinvar.backend.cuda.step import Step, Tensor, operation

_TILE = 1024


@operation
def causal_conv(
    step: Step,
    x: Tensor,
    group: int,
    layer: int,
    weight: Floats,
    bias: Floats | None,
    kind: str,
    result_dtype: Any = torch.float32,
) -> Tensor:
    pool: StatePool = step.caches[group]
    lists = step.lists
    rows, spans = step.shape.rows, step.shape.spans
    out = step.empty(rows, pool.shape.channels, result_dtype)
    row_tiles = 0 if rows == spans else cdiv(rows, convolution.ROWS.value)  # Decoding has only starts.
    launching.launch(
        convolution.convolve,
        (spans + row_tiles, cdiv(out.width, convolution.COLUMNS.value)),
        x.data,
        step.constants(weight),
        step.constants(bias),
        lists.spans,
        lists.positions,
        lists.table_starts[group],
        lists.tables,
        pool.rings[layer],
        out.data,
        step.faults,
        rows,
        spans,
        CHANNELS=out.width,
        TAPS=pool.shape.taps,
        GATED=kind == "gated",
        STRIDE=x.stride,
        OUT_STRIDE=out.stride,
        BLOCK_WORDS=pool.block_words,
        RING_ROWS=pool.layout.ring_rows,
        RING_STRIDE=pool.layout.ring_stride,
    )
    return out


@operation
def delta_rule(
    step: Step,
    x: Tensor,
    gates: Tensor,
    group: int,
    layer: int,
    key_heads: int,
    gate_start: int,
    rates: Floats,
    step_bias: Floats,
) -> Tensor:
    return _run_heads(step, x, gates, group, layer, key_heads, gate_start, rates, step_bias)


@operation
def selective_scan(
    step: Step,
    x: Tensor,
    gates: Tensor,
    group: int,
    layer: int,
    key_heads: int,
    gate_start: int,
    rates: Floats,
    step_bias: Floats,
    skip: Floats,
    min_step: float,
    max_step: float,
) -> Tensor:
    limits = (min_step, max_step)
    return _run_heads(step, x, gates, group, layer, key_heads, gate_start, rates, step_bias, skip, limits)


def _run_heads(
    step: Step,
    x: Tensor,
    gates: Tensor,
    group: int,
    layer: int,
    key_heads: int,
    gate_start: int,
    rates: Floats,
    step_bias: Floats,
    skip: Floats | None = None,
    step_limits: tuple[float, float] = (0.0, math.inf),
) -> Tensor:
    """The delta rule on the columns `[queries, keys, values]`, or with `skip`, Mamba-2 on `[x, B, C]`."""
    pool: StatePool = step.caches[group]
    shape, layout = pool.shape, pool.layout
    out = step.empty(x.count, shape.heads * shape.value_dim)
    all_keys = key_heads * shape.key_dim
    is_delta = skip is None

    vectors = x.data.new_empty((x.count, key_heads, 2, layout.keys))
    factors = x.data.new_empty((x.count, shape.heads, 2))
    # A tile that followed the number of heads would give a shard another order of sums.
    key_head_tile = max(1, _TILE // layout.keys)
    tiles = cdiv(key_heads, key_head_tile)
    launching.launch(
        recurrence.prepare,
        (x.count, tiles),
        x.data,
        gates.data,
        step.constants(rates),
        step.constants(step_bias),
        vectors,
        factors,
        *step_limits,
        IS_DELTA=is_delta,
        HEADS=shape.heads,
        KEY_HEADS=key_heads,
        KEY_DIM=shape.key_dim,
        QUERY_START=0 if is_delta else out.width + all_keys,
        KEY_START=all_keys if is_delta else out.width,
        GATE_START=gate_start,
        STRIDE=x.stride,
        GATE_STRIDE=gates.stride,
        KEYS=layout.keys,
        HEAD_TILE=next_power_of_2(cdiv(shape.heads, tiles)),
        KEY_HEAD_TILE=key_head_tile,
    )
    launching.launch(
        recurrence.advance,
        (shape.heads * layout.strips, step.shape.spans),
        x.data,
        vectors,
        factors,
        step.constants(skip),
        step.lists.spans,
        step.lists.table_starts[group],
        step.lists.tables,
        pool.heads[layer],
        out.data,
        step.faults,
        HEADS=shape.heads,
        KEY_HEADS=key_heads,
        VALUE_DIM=shape.value_dim,
        VALUE_START=2 * all_keys if is_delta else 0,
        STRIDE=x.stride,
        OUT_STRIDE=out.stride,
        MAX_DRAFTS=shape.max_drafts,
        KEYS=layout.keys,
        STRIPS=layout.strips,
        MATRIX_AT=layout.matrix_at,
        LOG_AT=layout.log_at,
        UPDATE_WORDS=layout.update,
        HEAD_WORDS=layout.head,
        BLOCK_WORDS=pool.block_words,
        num_warps=recurrence.WARPS,
    )
    return out


@triton.jit
def _gated_norm(
    x: tl.tensor,
    gate: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    GATE_FIRST: tl.constexpr,
    GATE_START: tl.constexpr,
    STRIDE: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    RUNS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A program takes `RUNS` runs of `SIZE` columns in one row."""
    wait_for_inputs()
    row = tl.program_id(0).to(tl.int64)
    starts = (tl.program_id(1) * RUNS + tl.arange(0, RUNS))[:, None] * SIZE
    # A 16-bit result would otherwise give a thread eight columns, and so the sum another order.
    within = tl.max_contiguous(tl.arange(0, TILE), min(TILE, 4))[None, :]
    columns = starts + within
    inside = (starts < WIDTH) & (within < SIZE)
    runs = tl.load(x + row * STRIDE + columns, inside, 0.0)
    gates = tl.load(gate + row * GATE_STRIDE + GATE_START + columns, inside, 0.0)
    gates = times_sigmoid(gates, gates)
    if GATE_FIRST:
        runs *= gates
    runs *= inverse_rms(tl.sum(runs * runs, 1), SIZE, epsilon)[:, None]
    runs *= tl.load(weight + columns, inside, 0.0)
    if not GATE_FIRST:
        runs *= gates
    tl.store(out + row * STRIDE + columns, runs, inside)


@operation
def gated_norm(
    step: Step,
    x: Tensor,
    gate: Tensor,
    gate_start: int,
    weight: Floats,
    size: int,
    epsilon: float,
    gate_first: bool,
    result_dtype: Any = torch.float32,
) -> Tensor:
    out = step.empty(x.count, x.width, result_dtype)
    tile = next_power_of_2(size)
    runs = max(1, _TILE // tile)
    launching.launch(
        _gated_norm,
        (out.count, cdiv(x.width, runs * size)),
        x.data,
        gate.data,
        step.constants(weight),
        out.data,
        epsilon,
        WIDTH=x.width,
        SIZE=size,
        GATE_FIRST=gate_first,
        GATE_START=gate_start,
        STRIDE=out.stride,
        GATE_STRIDE=gate.stride,
        RUNS=runs,
        TILE=tile,
        num_warps=4 if tile <= 2 * _TILE else 16,
    )
    return out
