"""Operations on single rows of activations, each below its kernel. A program takes one row."""

import triton
import triton.language as tl

from elinvar.backend.base import Floats
from elinvar.backend.cuda import launching
from elinvar.backend.cuda.kernels.math import capped
from elinvar.backend.cuda.kernels.primitives import wait_for_inputs
from elinvar.backend.cuda.step import Step, Tensor, as_tensor, operation

_TILE = 1024


@triton.jit
def _soft_cap(x: tl.tensor, out: tl.tensor, cap: tl.tensor, STRIDE: tl.constexpr, TILE: tl.constexpr) -> None:
    wait_for_inputs()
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
