"""Linear layers on tensor cores, in the CPU's recipes. matrix.py describes the weights' layout, and
formats.py their traits.

Every sum runs over the inputs in order, 64 at a time, in one program.
"""

import triton
import triton.language as tl

from elinvar.backend.cuda.kernels.primitives import dot, wait_for_inputs

GROUP = tl.constexpr(64)
HALF = tl.constexpr(32)
# The fewest rows of Hopper's instruction. One tile serves every batch, so that a row meets the same
# instructions whatever is beside it.
ROWS = tl.constexpr(64)
# Few, so that a matrix of 4,096 outputs still has a program for nearly every multiprocessor.
OUTPUTS = tl.constexpr(32)
RUN = tl.constexpr(1024)
"""Inputs that one program rounds or looks up."""


@triton.jit
def _hadamard(groups: tl.tensor) -> tl.tensor:
    common = tl.arange(0, GROUP)[:, None] & tl.arange(0, GROUP)[None, :]
    common ^= common >> 3
    signs = 1 - 2 * ((common ^ common >> 1 ^ common >> 2) & 1)
    return dot(groups, signs.to(tl.float32), tl.zeros(groups.shape, tl.float32))


@triton.jit
def _levels(nibbles: tl.tensor, NIBBLES: tl.constexpr) -> tl.tensor:
    """The integers that nibbles stand for."""
    if NIBBLES == "uniform":
        levels = nibbles.to(tl.int32) - 8
    else:
        # csrc/formats/int4.h has these sizes: 6, 18, 31, 45 and 60, 77, 98, 127.
        rank = tl.where(nibbles < 8, 7 - nibbles.to(tl.int32), nibbles.to(tl.int32) - 8)
        size = tl.where(rank < 4, 0x2D1F1206, 0x7F624D3C) >> (rank & 3) * 8 & 0xFF
        levels = tl.where(nibbles < 8, -size, size)
    return levels.to(tl.int8)


@triton.jit
def _moved(pointer: tl.tensor, offsets: tl.tensor, expert: tl.tensor, PART: tl.constexpr) -> tl.tensor:
    """Moves a pointer from a part of the first expert's matrix to the same part of this one's."""
    return pointer + tl.multiple_of(tl.load(offsets + 3 * expert + PART), 16)


@triton.jit
def embed(
    ids: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    addend: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    outputs: tl.tensor,
    INPUTS: tl.constexpr,
    NIBBLES: tl.constexpr,
    CHANNEL_SCALES: tl.constexpr,
    SCALE_RUN: tl.constexpr,
    ROTATED: tl.constexpr,
) -> None:
    """Looks up a run of one row of a table."""
    wait_for_inputs()
    row = tl.program_id(0).to(tl.int64)
    entry = tl.maximum(tl.load(ids + row), 0).to(tl.int64)
    groups = tl.program_id(1) * (RUN // GROUP) + tl.arange(0, RUN // GROUP)[:, None]
    within = tl.arange(0, GROUP)[None, :]
    columns = groups * GROUP + within
    inside = columns < INPUTS
    if NIBBLES != "none":
        pairs = tl.load(weights + entry * (INPUTS // 2) + groups * HALF + within % HALF, inside, 0)
        values = _levels(tl.where(within < HALF, pairs & 15, pairs >> 4), NIBBLES).to(tl.float32)
    else:
        values = tl.load(weights + entry * INPUTS + columns, inside, 0.0).to(tl.float32)
    if ROTATED:
        values = _hadamard(values)
    if CHANNEL_SCALES:
        values *= tl.load(scales + entry)
    elif scales is not None:
        values *= tl.load(scales + columns // SCALE_RUN * outputs + entry, inside, 0.0).to(tl.float32)
    values *= scale
    if addend is not None:
        values += tl.load(addend + row * INPUTS + columns, inside, 0.0)
    tl.store(out + row * INPUTS + columns, values, inside)


@triton.jit
def round_inputs(
    x: tl.tensor,
    input_scales: tl.tensor,
    routes: tl.tensor,
    offsets: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    WIDTH: tl.constexpr,
    INPUTS: tl.constexpr,
    SCALE_RUN: tl.constexpr,
    ROTATED: tl.constexpr,
    COPIES: tl.constexpr,
    TOP_K: tl.constexpr,
    ROUTE_STRIDE: tl.constexpr,
) -> None:
    """Rounds inputs to the weights' float type, or to int8 with a scale for every `SCALE_RUN` inputs."""
    wait_for_inputs()
    row = tl.program_id(0).to(tl.int64)
    groups = tl.program_id(1) * (RUN // SCALE_RUN) + tl.arange(0, RUN // SCALE_RUN)
    columns = groups[:, None] * SCALE_RUN + tl.arange(0, SCALE_RUN)[None, :]
    values = tl.load(x + row // COPIES * INPUTS + columns, columns < WIDTH, 0.0)
    if input_scales is not None:
        if routes is not None:
            expert = tl.load(routes + row // TOP_K * ROUTE_STRIDE + row % TOP_K).to(tl.int32)
            input_scales = _moved(input_scales, offsets, expert, 2)
        values *= tl.load(input_scales + columns, columns < WIDTH, 0.0)
    if ROTATED:
        values = _hadamard(values)
    if scales is not None:
        # The floor keeps a run of zeros finite, and the sum carries a fault on.
        scale = (tl.maximum(tl.max(tl.abs(values), 1), 1e-30) + tl.sum(values * 0.0, 1)) / 127.0
        tl.store(scales + row * (INPUTS // SCALE_RUN) + groups, scale, groups < INPUTS // SCALE_RUN)
        values = tl.floor(values / scale[:, None] + 0.5)
    tl.store(out + row * INPUTS + columns, values.to(out.dtype.element_ty), columns < INPUTS)


@triton.jit
def _sum_floats(
    x: tl.tensor,
    live: tl.tensor,
    weights: tl.tensor,
    total: tl.tensor,
    INPUTS: tl.constexpr,
) -> tl.tensor:
    within = tl.arange(0, GROUP)
    for first in range(0, INPUTS, GROUP):
        inputs = tl.load(x[:, None] + first + within[None, :], live[:, None], 0.0)
        tile = tl.load(weights[None, :] + first + within[:, None])
        total = dot(inputs, tile, total)
    return total


@triton.jit
def _sum_integers(
    x: tl.tensor,
    x_scales: tl.tensor,
    live: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    outputs: tl.tensor,
    total: tl.tensor,
    INPUTS: tl.constexpr,
    NIBBLES: tl.constexpr,
    CHANNEL_SCALES: tl.constexpr,
    SCALE_RUN: tl.constexpr,
) -> tl.tensor:
    within = tl.arange(0, HALF)
    for group in range(INPUTS // GROUP):
        if NIBBLES != "none":
            pairs = tl.load(weights[None, :] + group * HALF + within[:, None])
            low = _levels(pairs & 15, NIBBLES)
            high = _levels(pairs >> 4, NIBBLES)
        else:
            at = weights[None, :] + group * GROUP + within[:, None]
            low = tl.load(at)
            high = tl.load(at + HALF)
        inputs = x[:, None] + group * GROUP + within[None, :]
        first = tl.dot(tl.load(inputs, live[:, None], 0), low, out_dtype=tl.int32)
        second = tl.dot(tl.load(inputs + HALF, live[:, None], 0), high, out_dtype=tl.int32)
        if CHANNEL_SCALES:
            total += (first + second).to(tl.float32) * tl.load(x_scales + group, live, 0.0)[:, None]
        elif SCALE_RUN == GROUP:
            total += _scaled(first + second, x_scales, live, scales, outputs, group)
        else:
            total += _scaled(first, x_scales, live, scales, outputs, 2 * group)
            total += _scaled(second, x_scales, live, scales, outputs, 2 * group + 1)
    if CHANNEL_SCALES:
        total *= tl.load(scales)[None, :]
    return total


@triton.jit
def _scaled(
    dots: tl.tensor,
    x_scales: tl.tensor,
    live: tl.tensor,
    scales: tl.tensor,
    outputs: tl.tensor,
    run: tl.tensor,
) -> tl.tensor:
    by_row = tl.load(x_scales + run, live, 0.0)
    by_output = tl.load(scales + run * outputs).to(tl.float32)
    return dots.to(tl.float32) * (by_row[:, None] * by_output[None, :])


@triton.jit
def _activated(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION != "none":
        gate = x
        if ACTIVATION == "gelu":
            gate = x * (1.5957691 + 0.071354816 * x * x)
        x = x / (1.0 + tl.exp(-gate))
    return x


@triton.jit(do_not_specialize=["count"])
def multiply(
    x: tl.tensor,
    x_scales: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    order: tl.tensor,
    counts: tl.tensor,
    offsets: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    outputs: tl.tensor,
    out_stride: tl.tensor,
    INPUTS: tl.constexpr,
    NIBBLES: tl.constexpr,
    CHANNEL_SCALES: tl.constexpr,
    SCALE_RUN: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    """Multiplies rounded inputs. The grid is tiles of rows, tiles of outputs and experts. `order` lists
    each expert's rows."""
    wait_for_inputs()
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    expert = tl.program_id(2)
    live = rows < count
    if order is not None:
        if tl.program_id(0) * ROWS >= tl.load(counts + expert):
            return
        live = rows < tl.load(counts + expert)
        rows = tl.load(order + expert * count + rows, live, 0)
        weights = _moved(weights, offsets, expert, 0)
        if scales is not None:
            scales = _moved(scales, offsets, expert, 1)
    rows = rows.to(tl.int64)
    WIDE: tl.constexpr = 2 * OUTPUTS if GATED else OUTPUTS
    ROW_ITEMS: tl.constexpr = INPUTS if NIBBLES == "none" else INPUTS // 2
    stored = tl.program_id(1).to(tl.int64) * WIDE + tl.arange(0, WIDE)
    total = tl.zeros((ROWS, WIDE), tl.float32)
    if scales is None:
        total = _sum_floats(x + rows * INPUTS, live, weights + stored * ROW_ITEMS, total, INPUTS)
    else:
        own_scales = x_scales + rows * (INPUTS // SCALE_RUN)
        total = _sum_integers(
            x + rows * INPUTS,
            own_scales,
            live,
            weights + stored * ROW_ITEMS,
            scales + stored,
            outputs,
            total,
            INPUTS,
            NIBBLES,
            CHANNEL_SCALES,
            SCALE_RUN,
        )
    if bias is not None:
        total += tl.load(bias + stored)[None, :]
    if GATED:
        gates, values = tl.split(tl.permute(tl.reshape(total, (ROWS, 2, OUTPUTS)), (0, 2, 1)))
        result = _activated(gates, ACTIVATION) * values
    else:
        result = _activated(total, ACTIVATION)
    at = rows[:, None] * out_stride + tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)[None, :]
    if residual is not None:
        result += tl.load(residual + at, live[:, None], 0.0)
    tl.store(out + at, result, live[:, None])
