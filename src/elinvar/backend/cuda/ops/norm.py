"""RMS and layer norms. A program takes one row."""

from typing import Any

import torch
import triton
import triton.language as tl

from elinvar.backend.base import Floats
from elinvar.backend.cuda import launching
from elinvar.backend.cuda.kernels.primitives import wait_for_inputs
from elinvar.backend.cuda.step import Step, Tensor, data_of, operation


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
    # A narrower result would otherwise give a thread more columns, and the sums another order.
    columns = tl.max_contiguous(tl.arange(0, TILE), min(TILE, 4))
    inside = columns < WIDTH
    weights = tl.load(weight + columns, inside, 0.0)
    wait_for_inputs()
    at = tl.program_id(0).to(tl.int64) * STRIDE + columns
    row = tl.load(x + at, inside, 0.0)
    if bias is not None:
        row = tl.where(inside, row - tl.sum(row) / WIDTH, 0.0)
    squares = tl.sum(row * row)
    # An overflowed sum would otherwise give a clean row of zeros.
    scale = 1.0 / tl.sqrt(squares / WIDTH + epsilon) + squares * 0.0
    row = row * scale * weights
    if bias is not None:
        row += tl.load(bias + columns, inside, 0.0)
    if residual is not None:
        row += tl.load(residual + at, inside, 0.0)
    tl.store(out + at, row.to(out.dtype.element_ty), inside)


@operation
def norm(
    step: Step,
    x: Tensor,
    residual: Tensor | None,
    weight: Floats,
    bias: Floats | None,
    epsilon: float,
    result_dtype: Any = torch.float32,
) -> Tensor:
    out = step.empty(x.count, x.width, result_dtype)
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
