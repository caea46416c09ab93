"""Tensors from and to the wire. Every malformed one raises `RequestError` with its name."""

import math
import struct
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from elinvar.errors import RequestError

Tensor: TypeAlias = NDArray[Any]
"""A BYTES tensor holds `str` objects."""

DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype("?"),
    "BYTES": np.dtype(object),
    **{f"INT{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"UINT{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
    **{f"FP{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
}

_LENGTH = struct.Struct("<I")
_MAX_RANK = 8
_MAX_DIMENSION = 1 << 26
_PYTHON_TYPES: dict[str, tuple[type, ...]] = {
    "b": (bool,),
    "i": (int,),
    "u": (int,),
    "f": (int, float),
    "O": (str, bytes),
}


def from_raw(name: str, datatype: str, shape: Sequence[int], data: bytes) -> Tensor:
    """Decodes little-endian, row-major bytes, with a four-byte length before each BYTES element."""
    dtype, count = _check(name, datatype, shape)
    if datatype == "BYTES":
        return from_values(name, datatype, shape, _split_elements(name, data, count))
    if len(data) != count * dtype.itemsize:
        raise RequestError(
            name, f"has {len(data)} bytes of data, but its shape and type need {count * dtype.itemsize}"
        )
    flat = np.frombuffer(data, np.uint8) != 0 if datatype == "BOOL" else np.frombuffer(data, dtype)
    return flat.reshape(shape)


def from_values(name: str, datatype: str, shape: Sequence[int], values: list[Any]) -> Tensor:
    """A tensor of Python values, which may be flat or nested."""
    dtype, count = _check(name, datatype, shape)
    while values and all(isinstance(value, list) for value in values):
        values = [item for value in values for item in value]
    if len(values) != count:
        raise RequestError(name, f"has {len(values)} elements, but its shape needs {count}")
    if not all(type(value) in _PYTHON_TYPES[dtype.kind] for value in values):
        raise RequestError(name, f"has an element that is not of type {datatype}")
    try:
        with np.errstate(over="ignore"):
            return np.array(
                [value.decode() if type(value) is bytes else value for value in values], dtype
            ).reshape(shape)
    except UnicodeDecodeError:
        raise RequestError(name, "has an element that is not valid UTF-8") from None
    except OverflowError:
        raise RequestError(name, f"has an element outside the range of {datatype}") from None


def datatype_of(tensor: Tensor) -> str:
    return next(name for name, dtype in DTYPES.items() if dtype == tensor.dtype)


def to_raw(tensor: Tensor) -> bytes:
    if tensor.dtype != object:
        return tensor.tobytes()
    return b"".join(_LENGTH.pack(len(data)) + data for data in map(str.encode, tensor.ravel()))


def _check(name: str, datatype: str, shape: Sequence[int]) -> tuple[np.dtype[Any], int]:
    """Returns the dtype and the number of elements."""
    if datatype not in DTYPES:
        raise RequestError(
            name, f"has the datatype {datatype[:20]!r}, which is not one of {', '.join(DTYPES)}"
        )
    if len(shape) > _MAX_RANK or min(shape, default=0) < 0 or math.prod(filter(None, shape)) > _MAX_DIMENSION:
        raise RequestError(name, f"has an impossible shape: {list(shape[:_MAX_RANK])}")
    return DTYPES[datatype], math.prod(shape)


def _split_elements(name: str, data: bytes, count: int) -> list[bytes]:
    elements: list[bytes] = []
    at = 0
    while at < len(data):
        start = at + _LENGTH.size
        if start > len(data) or (at := start + _LENGTH.unpack_from(data, at)[0]) > len(data):
            raise RequestError(name, "has a length prefix that runs past the end of its data")
        if len(elements) == count:
            raise RequestError(name, f"has more than the {count} elements that its shape needs")
        elements.append(data[start:at])
    return elements
