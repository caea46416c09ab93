"""Tensors of quantized blocks. An element is one block, and its only field names its type.

The types are GGUF's, and a few of our own for the weights that safetensors files keep in several tensors.
"""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from elinvar.errors import SetupError

ALWAYS_KEPT = frozenset({"Q8_0", "Q4_0", "MXFP4"})
"""The types that are multiplied as they are, even with --widen-weights."""
_OWN_TYPES = {"U4G32", "U4G128", "U8G32", "U8G128", "FP8"}
NATIVE = frozenset(
    {"Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q4_1", "Q5_0", "Q5_1", "IQ4_NL", "IQ4_XS", *_OWN_TYPES}
)
"""The other types that the CPU's kernels multiply as they are. Release 0.1.0 widened them."""
_MXFP4_LEVELS = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], np.int8)
"""Twice the value of each code."""


def block_type(tensor: NDArray[Any]) -> str | None:
    """The type of a quantized tensor, such as "Q8_0", or None for a float one."""
    return tensor.dtype.names[0] if tensor.dtype.names else None


def block_dtype(name: str, weights: int, size: int) -> np.dtype[Any]:
    """The dtype of a block of `size` bytes that holds this many `weights`."""
    return np.dtype([(name, f"V{size}")], metadata={"weights": weights})


def shape_of(tensor: NDArray[Any]) -> tuple[int, ...]:
    """A tensor's shape in weights, not in blocks."""
    if not tensor.dtype.metadata:
        return tensor.shape
    return (*tensor.shape[:-1], tensor.shape[-1] * tensor.dtype.metadata["weights"])


def input_order(tensor: NDArray[Any]) -> NDArray[np.intp] | None:
    """For each stored column of a matrix, the input that it multiplies; None if they are in order."""
    return tensor.dtype.metadata.get("order") if tensor.dtype.metadata else None


def with_input_order(tensor: NDArray[Any], order: NDArray[np.intp]) -> NDArray[Any]:
    """Reorders a matrix's columns without cutting its blocks. Selections of its rows keep the order."""
    assert tensor.dtype.metadata
    return tensor.view(np.dtype(tensor.dtype.descr, metadata={**tensor.dtype.metadata, "order": order}))


def to_floats(tensor: NDArray[Any]) -> NDArray[np.float32]:
    """Dequantizes or widens a tensor to fp32."""
    if not (name := block_type(tensor)):
        return tensor.astype(np.float32)
    floats = _dequantize_own(tensor, name) if name in _OWN_TYPES else _dequantize_gguf(tensor, name)
    order = input_order(tensor)
    return floats if order is None else floats.take(np.argsort(order), axis=-1)


def join_integers(
    values: NDArray[np.uint8], scales: NDArray[Any], zeros: NDArray[np.uint8], bits: int
) -> NDArray[Any]:
    """Blocks for csrc/formats/grouped.h, from `[outputs, inputs]` values of up to 8 bits, and
    `[outputs, blocks]` scales and zero points."""
    size = values.shape[1] // scales.shape[1]
    if bits <= 4:
        values = values[:, 0::2] | values[:, 1::2] << np.uint8(4)
    name = f"U{4 if bits <= 4 else 8}G{size}"
    return _join(name, size, values, scale=scales.astype("<f4"), zero=zeros.astype("<u2"))


def join_fp8(values: NDArray[np.uint8], scales: NDArray[Any]) -> NDArray[Any]:
    """Blocks for csrc/formats/fp8.h, from `[outputs, inputs]` E4M3 bytes and `[outputs, blocks]` scales."""
    return _join("FP8", values.shape[1] // scales.shape[1], values, scale=scales.astype("<f4"))


def _join(name: str, weights: int, values: NDArray[np.uint8], **header: NDArray[Any]) -> NDArray[Any]:
    shape = header["scale"].shape
    fields = [np.ascontiguousarray(field).view(np.uint8) for field in header.values()]
    parts = [part.reshape(*shape, -1) for part in (*fields, values)]  # Each [outputs, blocks, bytes]
    size = sum(part.shape[2] for part in parts)
    blocks = np.concatenate(parts, axis=2, out=np.empty((*shape, size), np.uint8))
    return blocks.view(block_dtype(name, weights, size))[..., 0]


def _dequantize_own(tensor: NDArray[Any], name: str) -> NDArray[np.float32]:
    blocks = np.ascontiguousarray(tensor)[..., None].view(np.uint8)  # [..., blocks, bytes]
    if name == "FP8":
        levels = blocks[..., 4:].view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    else:
        values = blocks[..., 6:]
        if name.startswith("U4"):
            values = np.stack([values & 15, values >> 4], axis=-1).reshape(*tensor.shape, -1)
        levels = values.astype(np.float32) - blocks[..., 4:5]
    floats: NDArray[np.float32] = levels * blocks[..., :4].view("<f4")
    return floats.reshape(shape_of(tensor))


def _dequantize_gguf(tensor: NDArray[Any], name: str) -> NDArray[np.float32]:
    import gguf

    try:
        floats: NDArray[np.float32] = gguf.dequantize(tensor.view(np.uint8), gguf.GGMLQuantizationType[name])
    except NotImplementedError as error:
        raise SetupError(f"GGUF's {name} tensors are not supported; use a Q4_K_M or Q8_0 file") from error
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
    """Converts a matrix to Q8_0, so that parts of several types can be fused. `ALWAYS_KEPT` lose nothing."""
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
