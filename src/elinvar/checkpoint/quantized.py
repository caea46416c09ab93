"""Tensors of GGUF's quantized blocks. An element is one block, and its only field names its type."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from elinvar.errors import SetupError

KEPT = ("Q8_0", "Q4_0")
"""The types that the kernels multiply as they are."""


def block_type(tensor: NDArray[Any]) -> str | None:
    return tensor.dtype.names[0] if tensor.dtype.names else None


def block_dtype(name: str, weights: int, size: int) -> np.dtype[Any]:
    return np.dtype([(name, f"V{size}")], metadata={"weights": weights})


def shape_of(tensor: NDArray[Any]) -> tuple[int, ...]:
    """In weights, not in blocks."""
    if not tensor.dtype.metadata:
        return tensor.shape
    return (*tensor.shape[:-1], tensor.shape[-1] * tensor.dtype.metadata["weights"])


def to_floats(tensor: NDArray[Any]) -> NDArray[np.float32]:
    if not (name := block_type(tensor)):
        return tensor.astype(np.float32)
    import gguf

    try:
        floats: NDArray[np.float32] = gguf.dequantize(tensor.view(np.uint8), gguf.GGMLQuantizationType[name])
    except NotImplementedError as error:
        raise SetupError(f"GGUF's {name} tensors are not supported; use a Q8_0 or Q4_0 file") from error
    return floats


def to_q8_0(tensor: NDArray[Any]) -> NDArray[Any]:
    """For a matrix whose parts differ in type. Q8_0 and Q4_0 keep their values."""
    import gguf

    data = tensor.view(np.uint8)
    if block_type(tensor) == "Q4_0":
        scales, nibbles = np.split(data.reshape(len(data), -1, 18), [2], axis=2)
        data = np.concatenate([scales, (nibbles & 15) - np.uint8(8), (nibbles >> 4) - np.uint8(8)], axis=2)
    elif block_type(tensor) != "Q8_0":
        data = gguf.quantize(to_floats(tensor), gguf.GGMLQuantizationType.Q8_0)
    return data.reshape(len(data), -1).view(block_dtype("Q8_0", 32, 34))
