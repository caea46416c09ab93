"""Passes over rows of activations. A program takes one row."""

import triton
import triton.language as tl


@triton.jit
def capped(x: tl.tensor, cap: tl.tensor) -> tl.tensor:
    """An infinite x gives NaN, or the cap would hide an overflow."""
    decay = tl.exp(tl.abs(x) * (-2.0 / cap))
    size = cap * (1.0 - decay) / (1.0 + decay)
    return tl.where(x < 0, -size, size) + x * 0.0


@triton.jit
def soft_cap(x: tl.tensor, out: tl.tensor, cap: tl.tensor, STRIDE: tl.constexpr, TILE: tl.constexpr) -> None:
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    at = tl.program_id(0).to(tl.int64) * STRIDE + columns
    tl.store(out + at, capped(tl.load(x + at, columns < STRIDE, 0.0), cap), columns < STRIDE)


@triton.jit
def norm(
    x: tl.tensor,
    gain: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    columns = tl.arange(0, TILE)
    inside, at = columns < WIDTH, tl.program_id(0).to(tl.int64) * STRIDE + columns
    row = tl.load(x + at, inside, 0.0)
    if bias is not None:
        row = tl.where(inside, row - tl.sum(row) / WIDTH, 0.0)
    squares = tl.sum(row * row)
    # An overflowed sum would otherwise give a clean row of zeros.
    row = (
        row
        * (1.0 / tl.sqrt(squares / WIDTH + epsilon) + squares * 0.0)
        * tl.load(gain + columns, inside, 0.0)
    )
    if bias is not None:
        row += tl.load(bias + columns, inside, 0.0)
    if residual is not None:
        row += tl.load(residual + at, inside, 0.0)
    tl.store(out + at, row, inside)


@triton.jit
def rotary_angles(
    positions: tl.tensor,
    frequencies: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    COUNT: tl.constexpr,
    STRIDE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, waves = tl.program_id(0), tl.arange(0, TILE)
    angles = tl.load(positions + row).to(tl.float32) * tl.load(frequencies + waves, waves < COUNT, 0.0)
    tl.store(out + row * STRIDE + waves, tl.cos(angles) * scale, waves < COUNT)
    tl.store(out + row * STRIDE + COUNT + waves, tl.sin(angles) * scale, waves < COUNT)
