"""How each library stores one quantized matrix. A layout raises ValueError if its tensors do not fit."""

from collections.abc import Iterator, Set
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from elinvar.checkpoint.prequantized.config import QuantizationConfig
from elinvar.checkpoint.tensors import Checkpoint

_WORD_BITS = 32
# Where each of eight neighbouring outputs lies in a word of AWQ's.
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]


class Unpacked(NamedTuple):
    """A weight is `scale * (value - zero)`, with the scale and the zero point of its input's group."""

    values: NDArray[np.uint8]
    """`[outputs, inputs]`"""
    scales: NDArray[Any]
    zeros: NDArray[np.uint8] | None
    """Both `[outputs, groups]`. Without zero points, the values are FP8's bytes."""
    groups: NDArray[Any]
    """`[inputs]`"""
    bits: int


class Layout(Protocol):
    @property
    def parts(self) -> list[str]:
        """The names of the tensors that it may have."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def unpack(self, index: int | None) -> Unpacked:
        """`index` chooses one of stacked experts."""


def find_layouts(stored: Checkpoint, config: QuantizationConfig) -> Iterator[tuple[str, Layout]]:
    """Each quantized matrix, under the name that it would have in floats."""
    for name, entry in stored.entries.items():
        module, _, kind = name.rpartition(".")
        if kind == "qweight" and config.method in ("awq", "gptq"):
            yield f"{module}.weight", (Awq if config.method == "awq" else Gptq)(stored, config, module)
        elif kind == "weight_packed":
            yield f"{module}.weight", PackedIntegers(stored, config, f"{module}.weight")
        elif entry["dtype"] in ("I8", "F8_E4M3") and not name.endswith("_zero_point"):
            yield name, Bytes(stored, config, name)


@dataclass(frozen=True)
class _Stored:
    stored: Checkpoint
    config: QuantizationConfig
    name: str

    def _has(self, suffix: str) -> bool:
        return self.name + suffix in self.stored.shapes

    def _read(self, suffix: str, index: int | None = None) -> NDArray[Any]:
        if not self._has(suffix):
            raise ValueError(f"{self.name}{suffix} is missing")
        return self.stored.raw(self.name + suffix, index)

    def _words(self, suffix: str) -> NDArray[Any]:
        words = self._read(suffix)
        if words.dtype != np.int32 or words.ndim != 2:
            raise ValueError(f"{self.name}{suffix} is not a matrix of int32")
        return words

    def _groups(self, suffix: str, inputs: int, count: int) -> NDArray[Any]:
        """Each input's group. A file lists them if it has reordered the inputs by their activations."""
        listed = self._read(suffix) if self._has(suffix) else None
        if listed is None or (listed == -1).all():
            return _even_groups(inputs, count, self.config.column_groups)
        if listed.shape != (inputs,) or listed.dtype.kind != "i" or listed.min() < 0 or listed.max() >= count:
            raise ValueError(f"{self.name}{suffix} does not name a group for each input")
        return listed


class Awq(_Stored):
    """`[inputs, outputs / 8]` words, and `[groups, outputs]` scales."""

    @property
    def parts(self) -> list[str]:
        return [self.name + suffix for suffix in (".qweight", ".qzeros", ".scales")]

    @property
    def shape(self) -> tuple[int, ...]:
        inputs, words = self._words(".qweight").shape
        return 8 * words, inputs

    def unpack(self, index: int | None) -> Unpacked:
        outputs, inputs = self.shape
        places = np.arange(outputs).reshape(-1, 8)[:, _AWQ_PLACES].ravel()
        values = _fields(self._words(".qweight"), 4, outputs).T[places]
        zeros = _fields(self._words(".qzeros"), 4, outputs).T[places]
        groups = _even_groups(inputs, zeros.shape[1], self.config.column_groups)
        return Unpacked(values, self._read(".scales").T, zeros, groups, 4)


class Gptq(_Stored):
    """`[inputs * bits / 32, outputs]` words, and `[groups, outputs]` scales."""

    @property
    def parts(self) -> list[str]:
        return [self.name + suffix for suffix in (".qweight", ".qzeros", ".scales", ".g_idx")]

    @property
    def shape(self) -> tuple[int, ...]:
        words, outputs = self._words(".qweight").shape
        return outputs, words * _WORD_BITS // self._bits

    def unpack(self, index: int | None) -> Unpacked:
        outputs, inputs = self.shape
        values = _fields(self._words(".qweight").T, self._bits, inputs)
        zeros = self._zeros(outputs).T
        groups = self._groups(".g_idx", inputs, zeros.shape[1])
        return Unpacked(values, self._read(".scales").T, zeros, groups, self._bits)

    @property
    def _bits(self) -> int:
        bits: int = self._words(".qzeros").shape[1] * _WORD_BITS // max(1, self._words(".qweight").shape[1])
        if bits not in (2, 3, 4, 8):
            raise ValueError(f"it has {bits} bits, and not 2, 3, 4 or 8")
        return bits

    def _zeros(self, outputs: int) -> NDArray[np.uint8]:
        bits = self._bits
        words = self._words(".qzeros").view(np.uint32)
        if not self.config.zeros_lack_one:
            return _fields(words, bits, outputs)
        if _WORD_BITS % bits:
            return (_fields(words, bits, outputs) + np.uint8(1)) % np.uint8(2**bits)
        # The ones were taken from whole words, so a zero point of 0 has borrowed from its neighbour.
        ones = np.uint32((2**_WORD_BITS - 1) // (2**bits - 1))
        return _fields(words + ones, bits, outputs)


class PackedIntegers(_Stored):
    """The `pack-quantized` of compressed-tensors: `[outputs, inputs * bits / 32]` words."""

    @property
    def parts(self) -> list[str]:
        return [self.name + suffix for suffix in ("_packed", "_shape", "_scale", "_zero_point", "_g_idx")]

    @property
    def shape(self) -> tuple[int, ...]:
        outputs, inputs = map(int, self._read("_shape").ravel())
        return outputs, inputs

    def unpack(self, index: int | None) -> Unpacked:
        outputs, inputs = self.shape
        words = self._words("_packed")
        bits = words.shape[1] * _WORD_BITS // inputs
        if not 1 <= bits <= 8 or words.shape != (outputs, -(-inputs * bits // _WORD_BITS)):
            raise ValueError("its words are not integers of up to 8 bits")
        scales = _for_each_output(self._read("_scale"), outputs, self.config.row_groups)
        zeros = np.full(scales.shape, 2 ** (bits - 1), np.uint8)
        if self._has("_zero_point"):
            stored = self._read("_zero_point")
            if stored.dtype == np.int32:
                zeros = _fields(stored.T, bits, outputs).T
            else:
                zeros += _for_each_output(stored, outputs, self.config.row_groups).astype(np.uint8)
        groups = self._groups("_g_idx", inputs, scales.shape[1])
        return Unpacked(_fields(words, bits, inputs), scales, zeros, groups, bits)


class Bytes(_Stored):
    """Int8 or FP8, in the weights' own shape. A scale is for all, an output, a group or a block."""

    @property
    def parts(self) -> list[str]:
        return [self.name + suffix for suffix in ("", "_scale", "_scale_inv", "_zero_point", "_g_idx")]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shapes[self.name]

    def unpack(self, index: int | None) -> Unpacked:
        values = self._read("", index)
        outputs, inputs = values.shape
        # In spite of its name, `scale_inv` multiplies the values.
        scales = self._read("_scale_inv" if self._has("_scale_inv") else "_scale", index)
        scales = _for_each_output(scales, outputs, self.config.row_groups)
        groups = self._groups("_g_idx", inputs, scales.shape[1])
        stored_zeros = self._read("_zero_point", index) if self._has("_zero_point") else None
        if values.dtype == np.uint8:
            if stored_zeros is not None and stored_zeros.any():
                raise ValueError("it is FP8 with zero points")
            return Unpacked(values, scales, None, groups, 8)
        zeros = np.full(scales.shape, 128, np.uint8)
        if stored_zeros is not None:
            zeros += _for_each_output(stored_zeros, outputs, self.config.row_groups).astype(np.uint8)
        return Unpacked(values.view(np.uint8) + np.uint8(128), scales, zeros, groups, 8)


def _fields(words: NDArray[Any], bits: int, count: int) -> NDArray[np.uint8]:
    """The first `count` integers of each row, which is one stream of bits, the lowest first."""
    data = np.ascontiguousarray(words).view(np.uint8)
    if 8 * data.shape[1] < bits * count:
        raise ValueError("its tensors differ in size")
    fields: NDArray[np.uint8]
    if 8 % bits:
        stream = np.unpackbits(data, axis=1, count=bits * count, bitorder="little")
        fields = np.packbits(stream.reshape(len(data), count, bits), axis=2, bitorder="little")
    else:
        fields = np.stack([data >> shift & 2**bits - 1 for shift in range(0, 8, bits)], axis=2)
    return fields.reshape(len(data), -1)[:, :count]


def _even_groups(size: int, count: int, named_sizes: Set[int]) -> NDArray[np.intp]:
    """The group of each of `size` items. Only the last of the `count` groups may be smaller."""
    fitting = [named for named in named_sizes if -(-size // named) == count]
    if not count or (not fitting and size % count):
        raise ValueError(f"its {count} scales do not divide {size} weights")
    return np.arange(size) // max(fitting, default=size // count)


def _for_each_output(items: NDArray[Any], outputs: int, named_sizes: Set[int]) -> NDArray[Any]:
    """`[outputs, groups]`, from scales or zero points that several outputs may share."""
    rows = items.reshape(len(items) if items.ndim else 1, -1)
    return rows if len(rows) == outputs else rows[_even_groups(outputs, len(rows), named_sizes)]
