"""Starts a kernel."""

from typing import Any

import numpy as np

from elinvar.backend.cuda.interpreter import is_interpreted

INTERPRETED = is_interpreted()


def launch(kernel: Any, grid: tuple[int, ...], *arguments: object, **constants: object) -> None:
    if all(grid):
        # The interpreter computes with NumPy, which would warn about what IEEE arithmetic defines.
        with np.errstate(all="ignore"):
            kernel[grid](*arguments, **constants)


def _dot_in_order(builder: object, left: Any, right: Any, start: Any, *precision: object) -> Any:
    """A dot product that rounds alike everywhere in a tile, as a tensor core does and BLAS does not."""
    products = np.multiply(left.data[:, :, None], right.data[None], dtype=start.data.dtype, order="C")
    return type(start)(products.sum(1, dtype=products.dtype) + start.data, start.dtype.scalar)


if INTERPRETED:
    from triton.runtime.interpreter import InterpreterBuilder

    InterpreterBuilder.create_dot = _dot_in_order
