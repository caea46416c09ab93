"""Elementary functions that several kernels share. A GPU's `tl.exp` is within a few units in the last place,
so near 0 a difference from 1 is taken from a series."""

import triton
import triton.language as tl


@triton.jit
def capped(x: tl.tensor, cap: tl.tensor) -> tl.tensor:
    """`cap * tanh(x / cap)`. An infinite x gives NaN, or the cap would hide an overflow."""
    ratio = tl.abs(x) * (1.0 / cap)
    decay = tl.exp(ratio * -2.0)
    size = cap * (1.0 - decay) / (1.0 + decay)
    square = ratio * ratio
    series = tl.fma(square, 62 / 2835, -17 / 315)
    series = tl.fma(square, series, 2 / 15)
    series = tl.fma(square, series, -1 / 3)
    near_zero = tl.fma(square * series, x, x)
    return tl.where(ratio < 0.25, near_zero, tl.where(x < 0, -size, size)) + x * 0.0


@triton.jit
def times_sigmoid(x: tl.tensor, gate: tl.tensor) -> tl.tensor:
    """`x * sigmoid(gate)`"""
    decay = tl.exp(-tl.abs(gate))
    return tl.where(gate < 0, x * decay, x) / (decay + 1.0)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """`log(1 + exp(x))`. An infinite x gives NaN."""
    small = tl.exp(-tl.abs(x))
    # log(1 + small) is 2 atanh(ratio). Adding the 1 first would lose the digits of a small result.
    ratio = small / (small + 2.0)
    square = ratio * ratio
    series = tl.fma(square, 2 / 9, 2 / 7)
    series = tl.fma(square, series, 2 / 5)
    series = tl.fma(square, series, 2 / 3)
    series = tl.fma(square, series, 2.0)
    return tl.maximum(x, 0.0) + tl.where(small < 0.4, ratio * series, tl.log(small + 1.0)) + x * 0.0


@triton.jit
def inverse_rms(squares: tl.tensor, count: tl.constexpr, epsilon: tl.tensor) -> tl.tensor:
    """An RMS norm's factor, from a sum of `count` squares. An overflowed sum gives NaN, and not a clean 0."""
    return 1.0 / tl.sqrt(squares / count + epsilon) + squares * 0.0
