"""Starts a kernel."""

from typing import Any

import numpy as np

from elinvar.backend.devices import needs_gpu

INTERPRETED = not needs_gpu("cuda")


def launch(kernel: Any, grid: tuple[int, ...], *arguments: object, **constants: object) -> None:
    if all(grid):
        # The interpreter computes with NumPy, which would warn about what IEEE arithmetic defines.
        with np.errstate(all="ignore"):
            kernel[grid](*arguments, **constants)


def _dot_in_order(builder: object, left: Any, right: Any, start: Any, *precision: object) -> Any:
    """Like a tensor core, and unlike the interpreter's BLAS, rounds the same at every place in a tile."""
    products = np.multiply(left.data[:, :, None], right.data[None], dtype=start.data.dtype, order="C")
    return type(start)(products.sum(1, dtype=products.dtype) + start.data, start.dtype.scalar)


if INTERPRETED:
    from triton.runtime.interpreter import InterpreterBuilder

    InterpreterBuilder.create_dot = _dot_in_order
