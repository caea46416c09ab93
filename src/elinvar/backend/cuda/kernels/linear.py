"""Linear layers on tensor cores, in the CPU's recipes. matrix.py describes the weights' layout.

Every sum runs over the inputs in order, 64 at a time, in one program.
"""

import triton
import triton.language as tl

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
    return tl.dot(groups, signs.to(tl.float32), input_precision="ieee")


@triton.jit
def _levels(nibbles: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    if FORMAT == "q4_0":
        levels = nibbles.to(tl.int32) - 8
    else:
        # csrc/formats.h has these sizes: 6, 18, 31, 45 and 60, 77, 98, 127.
        rank = tl.where(nibbles < 8, 7 - nibbles.to(tl.int32), nibbles.to(tl.int32) - 8)
        size = tl.where(rank < 4, 0x2D1F1206, 0x7F624D3C) >> (rank & 3) * 8 & 0xFF
        levels = tl.where(nibbles < 8, -size, size)
    return levels.to(tl.int8)


@triton.jit
def _moved(pointer: tl.tensor, offsets: tl.tensor, expert: tl.tensor, PART: tl.constexpr) -> tl.tensor:
    """From a part of the first expert's matrix to the same part of this one's."""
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
    FORMAT: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    entry = tl.maximum(tl.load(ids + row), 0).to(tl.int64)
    groups = tl.program_id(1) * (RUN // GROUP) + tl.arange(0, RUN // GROUP)[:, None]
    within = tl.arange(0, GROUP)[None, :]
    columns = groups * GROUP + within
    inside = columns < INPUTS
    if FORMAT == "q4_0":
        pairs = tl.load(weights + entry * (INPUTS // 2) + groups * HALF + within % HALF, inside, 0)
        values = _levels(tl.where(within < HALF, pairs & 15, pairs >> 4), FORMAT).to(tl.float32)
    else:
        values = tl.load(weights + entry * INPUTS + columns, inside, 0.0).to(tl.float32)
    if FORMAT == "int8":
        values = _hadamard(values) * tl.load(scales + entry)
    elif scales is not None:
        values *= tl.load(scales + columns // HALF * outputs + entry, inside, 0.0).to(tl.float32)
    values *= scale
    if addend is not None:
        values += tl.load(addend + row * INPUTS + columns, inside, 0.0)
    tl.store(out + row * INPUTS + columns, values, inside)


@triton.jit
def round_inputs(
    x: tl.tensor,
    balance: tl.tensor,
    routes: tl.tensor,
    offsets: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    WIDTH: tl.constexpr,
    INPUTS: tl.constexpr,
    SHARED: tl.constexpr,
    ROTATED: tl.constexpr,
    COPIES: tl.constexpr,
    CHOSEN: tl.constexpr,
    ROUTE_STRIDE: tl.constexpr,
) -> None:
    """To the weights' float type, or to int8 with a scale for every `SHARED` inputs."""
    row = tl.program_id(0).to(tl.int64)
    groups = tl.program_id(1) * (RUN // SHARED) + tl.arange(0, RUN // SHARED)
    columns = groups[:, None] * SHARED + tl.arange(0, SHARED)[None, :]
    values = tl.load(x + row // COPIES * INPUTS + columns, columns < WIDTH, 0.0)
    if balance is not None:
        if routes is not None:
            expert = tl.load(routes + row // CHOSEN * ROUTE_STRIDE + row % CHOSEN).to(tl.int32)
            balance = _moved(balance, offsets, expert, 2)
        values *= tl.load(balance + columns, columns < WIDTH, 0.0)
    if ROTATED:
        values = _hadamard(values)
    if scales is not None:
        # The floor keeps a run of zeros finite, and the sum carries a fault on.
        scale = (tl.maximum(tl.max(tl.abs(values), 1), 1e-30) + tl.sum(values * 0.0, 1)) / 127.0
        tl.store(scales + row * (INPUTS // SHARED) + groups, scale, groups < INPUTS // SHARED)
        values = tl.floor(values / scale[:, None] + 0.5)
    tl.store(out + row * INPUTS + columns, values.to(out.dtype.element_ty), columns < INPUTS)


@triton.jit
def _sum_floats(
    x: tl.tensor,
    live: tl.tensor,
    weights: tl.tensor,
    total: tl.tensor,
    INPUTS: tl.constexpr,
    WIDEN: tl.constexpr,
) -> tl.tensor:
    within = tl.arange(0, GROUP)
    for first in range(0, INPUTS, GROUP):
        inputs = tl.load(x[:, None] + first + within[None, :], live[:, None], 0.0)
        tile = tl.load(weights[None, :] + first + within[:, None])
        if WIDEN:
            inputs, tile = inputs.to(tl.float32), tile.to(tl.float32)
        total = tl.dot(inputs, tile, total, input_precision="ieee")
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
    FORMAT: tl.constexpr,
) -> tl.tensor:
    within = tl.arange(0, HALF)
    for group in range(INPUTS // GROUP):
        if FORMAT == "int4" or FORMAT == "q4_0":
            pairs = tl.load(weights[None, :] + group * HALF + within[:, None])
            low, high = _levels(pairs & 15, FORMAT), _levels(pairs >> 4, FORMAT)
        else:
            at = weights[None, :] + group * GROUP + within[:, None]
            low, high = tl.load(at), tl.load(at + HALF)
        inputs = x[:, None] + group * GROUP + within[None, :]
        first = tl.dot(tl.load(inputs, live[:, None], 0), low, out_dtype=tl.int32)
        second = tl.dot(tl.load(inputs + HALF, live[:, None], 0), high, out_dtype=tl.int32)
        if FORMAT == "int8":
            total += (first + second).to(tl.float32) * tl.load(x_scales + group, live, 0.0)[:, None]
        elif FORMAT == "int4":
            total += _scaled(first + second, x_scales, live, scales, outputs, group)
        else:
            total += _scaled(first, x_scales, live, scales, outputs, 2 * group)
            total += _scaled(second, x_scales, live, scales, outputs, 2 * group + 1)
    if FORMAT == "int8":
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
    by_row, by_output = tl.load(x_scales + run, live, 0.0), tl.load(scales + run * outputs).to(tl.float32)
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
    FORMAT: tl.constexpr,
    SHARED: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    WIDEN: tl.constexpr,
) -> None:
    """The grid is tiles of rows, tiles of outputs and experts. `order` lists each expert's rows."""
    rows, expert = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(2)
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
    WIDE: tl.constexpr = OUTPUTS * (1 + GATED)
    ROW_ITEMS: tl.constexpr = INPUTS // (1 + (FORMAT == "int4") + (FORMAT == "q4_0"))
    stored = tl.program_id(1).to(tl.int64) * WIDE + tl.arange(0, WIDE)
    total = tl.zeros((ROWS, WIDE), tl.float32)
    if scales is None:
        total = _sum_floats(x + rows * INPUTS, live, weights + stored * ROW_ITEMS, total, INPUTS, WIDEN)
    else:
        own_scales = x_scales + rows * (INPUTS // SHARED)
        total = _sum_integers(
            x + rows * INPUTS,
            own_scales,
            live,
            weights + stored * ROW_ITEMS,
            scales + stored,
            outputs,
            total,
            INPUTS,
            FORMAT,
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
