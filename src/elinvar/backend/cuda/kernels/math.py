"""Elementary functions that several kernels share."""

import triton
import triton.language as tl


@triton.jit
def capped(x: tl.tensor, cap: tl.tensor) -> tl.tensor:
    """`cap * tanh(x / cap)`. An infinite x gives NaN, or the cap would hide an overflow."""
    decay = tl.exp(tl.abs(x) * (-2.0 / cap))
    size = cap * (1.0 - decay) / (1.0 + decay)
    return tl.where(x < 0, -size, size) + x * 0.0
