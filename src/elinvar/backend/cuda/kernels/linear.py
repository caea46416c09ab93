"""Linear layers on tensor cores. matrix.py describes the weights' layout, and tiles.py picks the tiles.

Every sum runs over the inputs in order, in one program.
"""

import triton
import triton.language as tl

from elinvar.backend.cuda.kernels.activations import activated, clamped_swiglu
from elinvar.backend.cuda.kernels.integers import HALF, sum_integers
from elinvar.backend.cuda.kernels.primitives import dot, prefetch, wait_for_inputs

# Programs that run together cover this many rows, so that their inputs and weights stay in the L2 cache.
BAND = tl.constexpr(2048)
STRIP = tl.constexpr(64)
"""The rows of one instruction of Hopper's tensor cores."""
_PREFETCHED = tl.constexpr(1024)
"""Weights of each output, which are asked for before the inputs are ready."""
_LINE = tl.constexpr(64)
"""Weights of 16 bits in a line of the L2 cache."""


@triton.jit
def of_expert(pointer: tl.tensor, offsets: tl.tensor, expert: tl.tensor, PART: tl.constexpr) -> tl.tensor:
    """Moves a pointer from a part of the first expert's matrix to the same part of this one's."""
    return pointer + tl.multiple_of(tl.load(offsets + 3 * expert + PART), 16)


@triton.jit
def _dense_tile(count: tl.tensor, COLUMNS: tl.constexpr, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The program's first row, and which of the `COLUMNS` tiles of outputs it has."""
    band = tl.program_id(0) // (BAND // ROWS * COLUMNS)
    within = tl.program_id(0) % (BAND // ROWS * COLUMNS)
    height = tl.cdiv(tl.minimum(count - band * BAND, BAND), ROWS)
    return band * BAND + within % height * ROWS, within // height


@triton.jit
def _expert_tile(
    counts: tl.tensor, index: tl.tensor, EXPERTS: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Of the `index`-th tile of rows: its expert, its first row among that one's, and how many that has."""
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
    rows = tl.load(counts + experts, experts < EXPERTS, 0)
    tiles = tl.cdiv(rows, ROWS)
    is_before = tl.cumsum(tiles, 0) <= index
    expert = tl.sum(is_before.to(tl.int32))
    first = (index - tl.sum(tl.where(is_before, tiles, 0))) * ROWS
    return expert, first, tl.sum(tl.where(experts == expert, rows, 0))


@triton.jit
def _sum_floats(
    x: tl.tensor, live: tl.tensor, weights: tl.tensor, INPUTS: tl.constexpr, STEP: tl.constexpr
) -> tl.tensor:
    within = tl.arange(0, STEP)
    total = tl.zeros((x.shape[0], weights.shape[0]), tl.float32)
    for first in range(0, INPUTS, STEP):
        inputs = tl.load(x[:, None] + first + within[None, :], live[:, None], 0.0)
        total = dot(inputs, tl.load(weights[None, :] + first + within[:, None]), total)
    return total


@triton.jit
def _finish(
    total: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    column: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    STRIDE: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
) -> None:
    """Applies the bias, the activation, the gate and the residual, and stores the tile."""
    ROWS: tl.constexpr = total.shape[0]
    OUTPUTS: tl.constexpr = total.shape[1]
    WIDTH: tl.constexpr = OUTPUTS // 2 if GATED else OUTPUTS
    if bias is not None:
        total += tl.load(bias + column * OUTPUTS + tl.arange(0, OUTPUTS))[None, :]
    if GATED:
        paired = tl.permute(tl.reshape(total, (ROWS, WIDTH // HALF, 2, HALF)), (0, 1, 3, 2))
        gates, values = tl.split(tl.reshape(paired, (ROWS, WIDTH, 2)))
        if LIMIT is not None:
            result = clamped_swiglu(gates, values, LIMIT, ALPHA)
        else:
            result = activated(gates, ACTIVATION) * values
    else:
        result = activated(total, ACTIVATION)
    at = rows.to(tl.int64)[:, None] * STRIDE + (column * WIDTH + tl.arange(0, WIDTH))[None, :]
    if residual is not None:
        result += tl.load(residual + at, live[:, None], 0.0)
    tl.store(out + at, result.to(out.dtype.element_ty), live[:, None])


@triton.jit(do_not_specialize=["count"])
def multiply(
    x: tl.tensor,
    x_scales: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    order: tl.tensor,
    counts: tl.tensor,
    offsets: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    STORED: tl.constexpr,
    INPUTS: tl.constexpr,
    EXPERTS: tl.constexpr,
    READERS: tl.constexpr,
    LEVELS: tl.constexpr,
    CHANNEL_SCALES: tl.constexpr,
    SCALE_RUN: tl.constexpr,
    STRIDE: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Multiplies the rounded inputs of `count` tokens. `order` lists each expert's rows of the result, and
    `READERS` of those share a row of inputs."""
    wait_for_inputs()
    COLUMNS: tl.constexpr = STORED // OUTPUTS
    if order is not None:
        column = tl.program_id(0) % COLUMNS
        expert, first, own_rows = _expert_tile(counts, tl.program_id(0) // COLUMNS, EXPERTS, ROWS)
        if own_rows == 0:
            return
        live = first + tl.arange(0, ROWS) < own_rows
        rows = tl.load(order + expert * count + first + tl.arange(0, ROWS), live, 0)
        weights = of_expert(weights, offsets, expert, 0)
        if scales is not None:
            scales = of_expert(scales, offsets, expert, 1)
        if bias is not None:
            bias += expert * STORED
    else:
        first, column = _dense_tile(count, COLUMNS, ROWS)
        rows = first + tl.arange(0, ROWS)
        live = rows < count
    sources = tl.where(live, rows // READERS, 0).to(tl.int64)
    outputs = column * OUTPUTS + tl.arange(0, OUTPUTS)
    weights += outputs.to(tl.int64) * (INPUTS if LEVELS is None else INPUTS // 2)
    if scales is None:
        total = _sum_floats(x + sources * INPUTS, live, weights, INPUTS, STEP)
    else:
        total = sum_integers(
            x + sources * INPUTS,
            x_scales + sources * (INPUTS // SCALE_RUN),
            weights,
            scales + outputs,
            STORED,
            INPUTS,
            LEVELS,
            CHANNEL_SCALES,
            SCALE_RUN,
            STEP,
            STAGES,
        )
    _finish(total, rows, live, column, bias, residual, out, STRIDE, GATED, ACTIVATION, LIMIT, ALPHA)


@triton.jit
def _sum_blocks(
    x: tl.tensor,
    weights: tl.tensor,
    row: tl.tensor,
    output: tl.tensor,
    INPUTS: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    ROWS: tl.constexpr = x.block_shape[0]
    STEP: tl.constexpr = x.block_shape[1]
    OUTPUTS: tl.constexpr = weights.block_shape[0]
    total = tl.zeros((ROWS, OUTPUTS), tl.float32)
    for first in tl.range(0, INPUTS, STEP, num_stages=STAGES):
        total = dot(x.load([row, first]), tl.trans(weights.load([output, first])), total)
    return total


@triton.jit(do_not_specialize=["count"])
def multiply_blocks(
    x_tiles: tl.tensor,
    x_strips: tl.tensor,
    weight_tiles: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    STORED: tl.constexpr,
    INPUTS: tl.constexpr,
    STRIDE: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """`multiply` for one matrix of floats, whose operands Hopper's copy engine brings by their descriptors.

    A tile that has rows only in its first strip leaves the others out, and gives their room to weights.
    """
    first, column = _dense_tile(count, STORED // OUTPUTS, ROWS)
    if count <= STRIP:
        # Memory would stand idle during the small kernel before this one.
        lines = tl.arange(0, _PREFETCHED // _LINE)[None, :] * _LINE % INPUTS
        prefetch(weights + (column * OUTPUTS + tl.arange(0, OUTPUTS)).to(tl.int64)[:, None] * INPUTS + lines)
    wait_for_inputs()
    if count - first <= STRIP:
        DEPTH: tl.constexpr = STAGES * (ROWS + OUTPUTS) // (STRIP + OUTPUTS)
        strip = _sum_blocks(x_strips, weight_tiles, first, column * OUTPUTS, INPUTS, DEPTH)
        few = first + tl.arange(0, STRIP)
        _finish(strip, few, few < count, column, bias, residual, out, STRIDE, GATED, ACTIVATION, LIMIT, ALPHA)
    else:
        total = _sum_blocks(x_tiles, weight_tiles, first, column * OUTPUTS, INPUTS, STAGES)
        rows = first + tl.arange(0, ROWS)
        _finish(
            total, rows, rows < count, column, bias, residual, out, STRIDE, GATED, ACTIVATION, LIMIT, ALPHA
        )
