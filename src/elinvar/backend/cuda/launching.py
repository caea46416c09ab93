"""Starts a kernel."""

from typing import Any

import numpy as np
import torch
from triton.runtime.errors import OutOfResources

from elinvar.backend.cuda.interpreter import is_interpreted

INTERPRETED = is_interpreted()
_CAPABILITY = torch.cuda.get_device_capability() if not INTERPRETED and torch.cuda.is_available() else (0, 0)
IS_HOPPER = INTERPRETED or _CAPABILITY == (9, 0)
"""The interpreter runs Hopper's kernels, which include those of other chips."""
OVERLAPS = _CAPABILITY >= (9, 0)
"""Whether a kernel starts while the one before it ends, which is Hopper's programmatic dependent launch."""

# A compiler that may fuse a product into a sum can round the same source in two ways.
OPTIONS = {"enable_fp_fusion": False, "launch_pdl": OVERLAPS}


def launch(kernel: Any, grid: tuple[int, ...], *arguments: object, **constants: object) -> None:
    """Raises ValueError for a kernel that does not fit the chip, which the warm-up then refuses."""
    if not all(grid):
        return
    if INTERPRETED:
        # The interpreter computes with NumPy, which would warn about what IEEE arithmetic defines.
        with np.errstate(all="ignore"):
            kernel[grid](*arguments, **constants)
        return
    try:
        kernel[grid](*arguments, **constants, **OPTIONS)
    except OutOfResources as error:
        raise ValueError(
            f"the kernel {kernel.__name__} needs more {error.name} than this GPU has: "
            f"{error.required:,}, where the limit is {error.limit:,}; use --device cpu"
        ) from error


def cdiv(size: int, divisor: int) -> int:
    """Divides, rounding up. Triton's own takes microseconds on the host, and launches call it often."""
    return -(-size // divisor)
