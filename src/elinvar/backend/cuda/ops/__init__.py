"""The operations of backend/ops/ on a GPU. Importing a module here registers those that it has."""

from elinvar.backend.cuda.ops import attention, exchanges, experts, linear, rows
from elinvar.backend.cuda.step import IMPLEMENTATIONS, Implementation

__all__ = ["attention", "exchanges", "experts", "find_implementation", "linear", "rows"]


def find_implementation(op: str) -> Implementation:
    if op not in IMPLEMENTATIONS:
        raise ValueError(f"the CUDA back end has no operation {op}; use --device cpu")
    return IMPLEMENTATIONS[op]
