"""Tensors of GGUF's quantized blocks. An element is one block, and its only field names its type."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from elinvar.errors import SetupError

KEPT = ("Q8_0", "Q4_0", "MXFP4")
"""The types that the kernels multiply as they are."""
_MXFP4_LEVELS = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], np.int8)
"""Twice the value of each code."""


def block_type(tensor: NDArray[Any]) -> str | None:
    """The GGUF type of a quantized tensor, such as "Q8_0", or None for a float one."""
    return tensor.dtype.names[0] if tensor.dtype.names else None


def block_dtype(name: str, weights: int, size: int) -> np.dtype[Any]:
    """The dtype of a block of `size` bytes that holds this many `weights`."""
    return np.dtype([(name, f"V{size}")], metadata={"weights": weights})


def shape_of(tensor: NDArray[Any]) -> tuple[int, ...]:
    """A tensor's shape in weights, not in blocks."""
    if not tensor.dtype.metadata:
        return tensor.shape
    return (*tensor.shape[:-1], tensor.shape[-1] * tensor.dtype.metadata["weights"])


def to_floats(tensor: NDArray[Any]) -> NDArray[np.float32]:
    """Dequantizes or widens a tensor to fp32."""
    if not (name := block_type(tensor)):
        return tensor.astype(np.float32)
    import gguf

    try:
        floats: NDArray[np.float32] = gguf.dequantize(tensor.view(np.uint8), gguf.GGMLQuantizationType[name])
    except NotImplementedError as error:
        raise SetupError(f"GGUF's {name} tensors are not supported; use a Q8_0 or Q4_0 file") from error
    return floats


def join_mxfp4(codes: NDArray[Any], scales: NDArray[Any]) -> NDArray[Any]:
    """GGUF's MXFP4 blocks, from safetensors' `[..., blocks, 16]` codes and `[..., blocks]` exponents.

    Safetensors has neighbouring weights in a byte, and GGUF has weights i and i + 16.
    """
    first = codes[..., :8]
    second = codes[..., 8:]
    blocks = np.empty((*scales.shape, 17), np.uint8)
    blocks[..., 0] = scales
    blocks[..., 1::2] = (first & 15) | (second << 4)
    blocks[..., 2::2] = (first >> 4) | (second & 240)
    return blocks.view(block_dtype("MXFP4", 32, 17))[..., 0]


def to_q8_0(tensor: NDArray[Any]) -> NDArray[Any]:
    """Converts a matrix to Q8_0, so that parts of different types can be fused. `KEPT` lose nothing."""
    import gguf

    data = tensor.view(np.uint8)
    if block_type(tensor) == "Q4_0":
        blocks = data.reshape(len(data), -1, 18)  # [outputs, blocks, 2 bytes of scale + 16 of nibbles]
        scales, nibbles = np.split(blocks, [2], axis=2)
        low = (nibbles & 15) - np.uint8(8)
        high = (nibbles >> 4) - np.uint8(8)
        data = np.concatenate([scales, low, high], axis=2)  # [outputs, blocks, 2 + 32]
    elif block_type(tensor) == "MXFP4":
        blocks = data.reshape(len(data), -1, 17)  # [outputs, blocks, an exponent + 16 bytes of nibbles]
        exponents, nibbles = np.split(blocks, [1], axis=2)
        scales = np.ldexp(np.float16(1), exponents.astype(np.int32) - 128).view(np.uint8)
        levels = _MXFP4_LEVELS.view(np.uint8)
        data = np.concatenate([scales, levels[nibbles & 15], levels[nibbles >> 4]], axis=2)
    elif block_type(tensor) != "Q8_0":
        data = gguf.quantize(to_floats(tensor), gguf.GGMLQuantizationType.Q8_0)
    return data.reshape(len(data), -1).view(block_dtype("Q8_0", 32, 34))
