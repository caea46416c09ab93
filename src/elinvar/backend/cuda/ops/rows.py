"""Operations on single rows of activations, each below its kernel. A program takes one row."""

import triton
import triton.language as tl

from elinvar.backend.base import Floats
from elinvar.backend.cuda import launching
from elinvar.backend.cuda.kernels.math import capped
from elinvar.backend.cuda.step import Step, Tensor, as_tensor, data_of, operation

_TILE = 1024


@triton.jit
def _soft_cap(x: tl.tensor, out: tl.tensor, cap: tl.tensor, STRIDE: tl.constexpr, TILE: tl.constexpr) -> None:
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    at = tl.program_id(0).to(tl.int64) * STRIDE + columns
    tl.store(out + at, capped(tl.load(x + at, columns < STRIDE, 0.0), cap), columns < STRIDE)


@operation
def soft_cap(step: Step, x: Tensor, cap: float) -> Tensor:
    out = step.empty(x.count, x.width)
    grid = (out.count, triton.cdiv(out.stride, _TILE))
    launching.launch(_soft_cap, grid, x.data, out.data, cap, STRIDE=out.stride, TILE=_TILE)
    return out


@triton.jit
def _norm(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    columns = tl.arange(0, TILE)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * STRIDE + columns
    row = tl.load(x + at, inside, 0.0)
    if bias is not None:
        row = tl.where(inside, row - tl.sum(row) / WIDTH, 0.0)
    squares = tl.sum(row * row)
    # An overflowed sum would otherwise give a clean row of zeros.
    scale = 1.0 / tl.sqrt(squares / WIDTH + epsilon) + squares * 0.0
    row = row * scale * tl.load(weight + columns, inside, 0.0)
    if bias is not None:
        row += tl.load(bias + columns, inside, 0.0)
    if residual is not None:
        row += tl.load(residual + at, inside, 0.0)
    tl.store(out + at, row, inside)


@operation
def norm(
    step: Step, x: Tensor, residual: Tensor | None, weight: Floats, bias: Floats | None, epsilon: float
) -> Tensor:
    out = step.empty(x.count, x.width)
    launching.launch(
        _norm,
        (out.count,),
        x.data,
        step.constants(weight),
        step.constants(bias),
        data_of(residual),
        out.data,
        epsilon,
        WIDTH=x.width,
        STRIDE=out.stride,
        TILE=triton.next_power_of_2(x.width),
        num_warps=8,
    )
    return out


@triton.jit
def _rotary_angles(
    positions: tl.tensor,
    frequencies: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    COUNT: tl.constexpr,
    STRIDE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    waves = tl.arange(0, TILE)
    angles = tl.load(positions + row).to(tl.float32) * tl.load(frequencies + waves, waves < COUNT, 0.0)
    tl.store(out + row * STRIDE + waves, tl.cos(angles) * scale, waves < COUNT)
    tl.store(out + row * STRIDE + COUNT + waves, tl.sin(angles) * scale, waves < COUNT)


@operation
def rotary_angles(step: Step, frequencies: Floats, scale: float) -> Tensor:
    count = len(frequencies)
    out = step.empty(step.shape.rows, 2 * count)
    launching.launch(
        _rotary_angles,
        (out.count,),
        step.lists.positions,
        step.constants(frequencies),
        out.data,
        scale,
        COUNT=count,
        STRIDE=out.stride,
        TILE=triton.next_power_of_2(count),
    )
    return out


@operation
def output_rows(step: Step, x: Tensor) -> Tensor:
    return Tensor(x.data.index_select(0, step.lists.output_rows[: step.shape.outputs]), x.width)


@operation
def columns(step: Step, x: Tensor, start: int, stop: int) -> Tensor:
    return as_tensor(x.data[:, start:stop], step.device)
