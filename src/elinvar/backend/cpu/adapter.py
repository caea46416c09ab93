"""Packs a LoRA adapter for the CPU's kernels."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from elinvar.backend.cpu import _kernels, memory
from elinvar.backend.weights import Factors


def pack_adapter(sites: Mapping[int, Factors]) -> _kernels.Adapter:
    """Lays the factors end to end, in memory of their own that goes back to the system with them."""
    layouts = {site: _layout(factors) for site, factors in sites.items()}
    rest = memory.reserve(sum(layout.bytes() for layout in layouts.values()))
    adapter = _kernels.Adapter()
    for site, (a, b, scale) in sites.items():
        size = layouts[site].bytes()
        adapter.add(site, layouts[site], scale, _as_bytes(a), _as_bytes(b), rest[:size])
        rest = rest[size:]
    return adapter


def _layout(factors: Factors) -> _kernels.Factors:
    rank, inputs = factors.a.shape
    return _kernels.Factors(rank, inputs, len(factors.b), factors.a.itemsize == 2)


def _as_bytes(matrix: NDArray[Any]) -> NDArray[np.uint8]:
    return np.ravel(matrix).view(np.uint8)
