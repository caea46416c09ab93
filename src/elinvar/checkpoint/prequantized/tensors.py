"""Shows a folder's quantized matrices as tensors of blocks, under the names that floats would have."""

import math
import re
from collections.abc import Iterator, Set
from contextlib import contextmanager
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from elinvar.checkpoint import quantized
from elinvar.checkpoint.prequantized.config import QuantizationConfig
from elinvar.checkpoint.prequantized.layouts import Unpacked, find_layouts
from elinvar.checkpoint.tensors import Checkpoint
from elinvar.errors import SetupError

# How another engine would round activations, keys and values. Elinvar finds its own scales.
_RUN_TIME_SCALES = re.compile(r"(\.(input|output|q|k|v|kv)_(scale|zero_point)|[._]activation_scale)$")
_INTEGER_BLOCKS = (128, 32)
_FP8_BLOCKS = (64,)


class PrequantizedTensors:
    """The `Tensors` of such a folder."""

    def __init__(self, stored: Checkpoint, config: QuantizationConfig) -> None:
        self.path = stored.path
        self._stored = stored
        self._layouts = dict(find_layouts(stored, config))
        parts = {part for layout in self._layouts.values() for part in layout.parts}
        self.shapes = {
            name: shape
            for name, shape in stored.shapes.items()
            if name not in parts and not _RUN_TIME_SCALES.search(name)
        }
        for name, layout in self._layouts.items():
            with self._explained(name):
                self.shapes[name] = layout.shape
        self._latest: dict[tuple[str, int | None], NDArray[Any]] = {}
        """The last matrix, since one that joins several is asked for once for each."""

    def zero_biases(self) -> set[str]:
        """AutoGPTQ gives every matrix a bias, even in a model that has none."""
        biases = {name.removesuffix("weight") + "bias" for name in self._layouts} & self.shapes.keys()
        return {name for name in biases if not self._stored.tensor(name).any()}

    def tensor(self, name: str, index: int | None = None) -> NDArray[Any]:
        if name not in self._layouts:
            return self._stored.tensor(name, index)
        if (name, index) not in self._latest:
            with self._explained(name):
                self._latest = {(name, index): _to_blocks(self._layouts[name].unpack(index))}
        return self._latest[name, index]

    def bytes_per_weight(self, kept: Set[str]) -> float:
        count = sum(map(math.prod, self.shapes.values()))
        offsets = [entry["data_offsets"] for entry in self._stored.entries.values()]
        size: int = sum(end - begin for begin, end in offsets)
        return max(size / max(1, count), 0 if kept >= quantized.NATIVE else 1)

    def mxfp4_weights(self) -> int:
        return 0

    def release(self) -> None:
        self._stored.release()

    @contextmanager
    def _explained(self, name: str) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise SetupError(
                f"{name} in {self.path} does not fit its quantization_config: {error}"
            ) from error


def _to_blocks(matrix: Unpacked) -> NDArray[Any]:
    """The largest blocks that each lie within a group. If there are none, floats keep the values."""
    values, scales, zeros, groups, bits = matrix
    if len(scales) != len(values) or (zeros is not None and zeros.shape != scales.shape):
        raise ValueError("its tensors differ in size")
    if scales.dtype.kind in "iu":
        raise ValueError("its scales are not floats")
    order = np.argsort(groups, kind="stable")
    is_in_order = (groups[order] == groups).all()
    for size in _FP8_BLOCKS if zeros is None else _INTEGER_BLOCKS:
        firsts = groups[order][::size]
        if not np.array_equal(firsts.repeat(size), groups[order]):
            continue
        ordered = values if is_in_order else values.take(order, axis=1)
        if zeros is None:
            blocks = quantized.join_fp8(ordered, scales[:, firsts])
        else:
            blocks = quantized.join_integers(ordered, scales[:, firsts], zeros[:, firsts], bits)
        return blocks if is_in_order else quantized.with_input_order(blocks, order)

    if zeros is None:
        levels = values.view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    else:
        levels = values.astype(np.float32) - zeros[:, groups]
    floats: NDArray[np.float32] = levels * scales[:, groups].astype(np.float32)
    return floats
