"""Chooses the kernel set."""

import functools
import logging
import os

from elinvar.backend.cpu import _kernels
from elinvar.errors import SetupError

_log = logging.getLogger(__name__)


def choose_kernel_set() -> str:
    """The fastest set, or the one in ELINVAR_ISA, once it has matched the scalar set here.

    The check takes milliseconds, and catches a compiler or an emulator that changes a bit.
    """
    candidates = _kernels.supported_sets()
    if forced := os.environ.get("ELINVAR_ISA"):
        if forced not in candidates:
            raise SetupError(
                f"ELINVAR_ISA is {forced!r}, but this processor runs only {', '.join(candidates)}"
            )
        candidates = candidates[candidates.index(forced) :]
    elif candidates == ["scalar"]:
        _log.warning("This processor has neither AVX2 nor NEON dot products, so the slow scalar kernels run")
    for name in candidates[:-1]:
        if _digest(name) == _digest("scalar"):
            return name
        _log.warning("The %s kernels differ from the scalar ones on this machine, so slower ones run", name)
    return "scalar"


@functools.cache
def _digest(kernel_set: str) -> int:
    """Once a process: every update of the weights opens a back end."""
    return _kernels.arithmetic_digest(kernel_set, 1)
