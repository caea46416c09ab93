"""Operations on single rows of activations, each below its kernel. A program takes one row."""

from typing import Any

import torch
import triton
import triton.language as tl

from elinvar.backend.base import Floats
from elinvar.backend.cuda import launching
from elinvar.backend.cuda.kernels.math import capped, inverse_rms
from elinvar.backend.cuda.kernels.primitives import wait_for_inputs
from elinvar.backend.cuda.launching import cdiv
from elinvar.backend.cuda.step import Step, Tensor, data_of, operation
from elinvar.backend.graph import Shape

_TILE = 1024


@triton.jit
def _scale(
    x: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    factor: tl.tensor,
    STRIDE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    wait_for_inputs()
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = columns < STRIDE
    at = tl.program_id(0).to(tl.int64) * STRIDE + columns
    row = tl.load(x + at, inside, 0.0)
    row = row * factor if residual is None else tl.fma(row, factor, tl.load(residual + at, inside, 0.0))
    tl.store(out + at, row, inside)


@operation
def scale(step: Step, x: Tensor, residual: Tensor | None, factor: float) -> Tensor:
    out = step.empty(x.count, x.width)
    grid = (out.count, cdiv(out.stride, _TILE))
    launching.launch(_scale, grid, x.data, data_of(residual), out.data, factor, STRIDE=out.stride, TILE=_TILE)
    return out


@triton.jit(do_not_specialize=["start", "outputs_only"])
def _layer_input(
    gates: tl.tensor,
    projected: tl.tensor,
    embedded: tl.tensor,
    output_rows: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    start: tl.tensor,
    outputs_only: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    wait_for_inputs()
    row = tl.program_id(0).to(tl.int64)
    token = tl.load(output_rows + row, outputs_only != 0, tl.program_id(0)).to(tl.int64)
    columns = tl.arange(0, TILE)
    inside = columns < WIDTH
    at = token * TOKEN_STRIDE + start + columns
    x = tl.load(projected + at, inside, 0.0)
    x = x * inverse_rms(tl.sum(x * x), WIDTH, epsilon) * tl.load(weight + columns, inside, 0.0)
    x += tl.load(embedded + at, inside, 0.0)
    tl.store(out + row * STRIDE + columns, x * tl.load(gates + row * STRIDE + columns, inside, 0.0), inside)


@operation
def layer_input(
    step: Step,
    gates: Tensor,
    projected: Tensor,
    embedded: Tensor,
    start: int,
    weight: Floats,
    epsilon: float,
    result_shape: Shape,
    result_dtype: Any = torch.float32,
) -> Tensor:
    out = step.empty(gates.count, gates.width, result_dtype)
    launching.launch(
        _layer_input,
        (out.count,),
        gates.data,
        projected.data,
        embedded.data,
        step.lists.output_rows,
        step.constants(weight),
        out.data,
        start,
        int(result_shape.outputs_only),
        epsilon,
        WIDTH=out.width,
        STRIDE=out.stride,
        TOKEN_STRIDE=projected.stride,
        TILE=triton.next_power_of_2(out.width),
    )
    return out


@triton.jit
def _soft_cap(x: tl.tensor, out: tl.tensor, cap: tl.tensor, STRIDE: tl.constexpr, TILE: tl.constexpr) -> None:
    wait_for_inputs()
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    at = tl.program_id(0).to(tl.int64) * STRIDE + columns
    tl.store(out + at, capped(tl.load(x + at, columns < STRIDE, 0.0), cap), columns < STRIDE)


@operation
def soft_cap(step: Step, x: Tensor, cap: float) -> Tensor:
    out = step.empty(x.count, x.width)
    grid = (out.count, cdiv(out.stride, _TILE))
    launching.launch(_soft_cap, grid, x.data, out.data, cap, STRIDE=out.stride, TILE=_TILE)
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
    wait_for_inputs()
    row = tl.program_id(0)
    waves = tl.arange(0, TILE)
    angles = tl.load(positions + row).to(tl.float32) * tl.load(frequencies + waves, waves < COUNT, 0.0)
    # These are libdevice's functions, which reduce a large angle exactly, and not the hardware's.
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


@triton.jit
def _copy_columns(
    left: tl.tensor,
    right: tl.tensor,
    rows: tl.tensor,
    out: tl.tensor,
    start: tl.tensor,
    LEFT_WIDTH: tl.constexpr,
    LEFT_STRIDE: tl.constexpr,
    RIGHT_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    wait_for_inputs()
    row = tl.program_id(0).to(tl.int64)
    source = row if rows is None else tl.load(rows + row).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    is_left = columns < LEFT_WIDTH
    x = tl.load(left + source * LEFT_STRIDE + start + columns, is_left, 0.0)
    if right is not None:
        is_right = (columns >= LEFT_WIDTH) & (columns < WIDTH)
        x = tl.where(is_left, x, tl.load(right + source * RIGHT_STRIDE + columns - LEFT_WIDTH, is_right, 0.0))
    tl.store(out + row * STRIDE + columns, x, columns < STRIDE)


def _copy(out: Tensor, left: Tensor, right: Tensor | None = None, rows: Any = None, start: int = 0) -> Tensor:
    """Fills `out` with the columns of `left` from `start`, then those of `right`, of all rows or `rows`."""
    launching.launch(
        _copy_columns,
        (out.count, cdiv(out.stride, _TILE)),
        left.data,
        data_of(right),
        rows,
        out.data,
        start,
        LEFT_WIDTH=left.width if right else out.width,
        LEFT_STRIDE=left.stride,
        RIGHT_STRIDE=right.stride if right else 0,
        WIDTH=out.width,
        STRIDE=out.stride,
        TILE=_TILE,
    )
    return out


@operation
def output_rows(step: Step, x: Tensor, result_dtype: Any = torch.float32) -> Tensor:
    return _copy(step.empty(step.shape.outputs, x.width, result_dtype), x, rows=step.lists.output_rows)


@operation
def columns(step: Step, x: Tensor, start: int, stop: int, result_dtype: Any = torch.float32) -> Tensor:
    return _copy(step.empty(x.count, stop - start, result_dtype), x, start=start)


@operation
def join_columns(step: Step, left: Tensor, right: Tensor, result_dtype: Any = torch.float32) -> Tensor:
    return _copy(step.empty(left.count, left.width + right.width, result_dtype), left, right)
