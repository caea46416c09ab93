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
