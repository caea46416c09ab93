"""The activations of backend/ops/linear.py. Where one would hide an overflow, it gives NaN."""

import triton
import triton.language as tl

from elinvar.backend.cuda.kernels.math import capped


@triton.jit
def _times_sigmoid(x: tl.tensor, gate: tl.tensor) -> tl.tensor:
    return x / (1.0 + tl.exp(-gate))


@triton.jit
def activated(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        x = _times_sigmoid(x, x)
    elif ACTIVATION == "gelu":
        # (1 + tanh(u)) / 2 is sigmoid(2 u), and GELU's u is sqrt(2 / pi) (x + 0.044715 x^3).
        x = _times_sigmoid(x, x * (1.5957691 + 0.071354816 * x * x))
    elif ACTIVATION == "gelu_erf":
        x = 0.5 * x * (1.0 + tl.erf(x * 0.70710678))
    elif ACTIVATION == "tanh":
        x = capped(x, 1.0)
    elif ACTIVATION == "relu":
        x = tl.maximum(x, 0.0) + x * 0.0
    elif ACTIVATION == "relu2":
        x = tl.where(x < 0, 0.0, x * x) + x * 0.0
    else:
        tl.static_assert(ACTIVATION == "none", "the CUDA back end has no such activation")
    return x


@triton.jit
def clamped_swiglu(
    gates: tl.tensor, values: tl.tensor, LIMIT: tl.constexpr, ALPHA: tl.constexpr
) -> tl.tensor:
    fault = gates * 0.0 + values * 0.0
    gates = tl.minimum(gates, LIMIT)
    values = tl.maximum(tl.minimum(values, LIMIT), -LIMIT)
    return _times_sigmoid(gates, gates * ALPHA) * (values + 1.0) + fault
