"""Reads the bytes of a GGUF header: its metadata and its table of tensors.

The gguf package's reader trusts every count, so one damaged length makes it loop until the memory is full.
"""

import math
import os
import struct
from pathlib import Path
from typing import IO, Any, NamedTuple

from elinvar.errors import SetupError

_MAX_HEADER_BYTES = 128 << 20
"""The largest vocabularies take about a tenth of this."""
_MAX_COUNT = 1 << 22
"""For keys, tensors and the items of all arrays together. The largest vocabularies have under a million."""
_MAX_DIMENSIONS = 4
_DEFAULT_ALIGNMENT = 32
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
"""By GGUF's number for a value's type: its code for `struct`."""
_STRING = 8
_ARRAY = 9
_MAX_NESTING = 8


class Entry(NamedTuple):
    """Where a tensor lies in its file, and how it is stored."""

    type: str
    block_weights: int
    block_bytes: int
    shape: list[int]
    offset: int

    @property
    def size(self) -> int:
        """In bytes."""
        return math.prod(self.shape) // self.block_weights * self.block_bytes


def damaged(path: Path, cause: str) -> SetupError:
    return SetupError(f"{path} is cut off or damaged ({cause}); download it again")


class LayoutReader:
    """Reads one open file from its start. Every tensor that it lists lies within the file."""

    def __init__(self, path: Path, file: IO[bytes]) -> None:
        self._path = path
        self._file = file
        self._size = os.fstat(file.fileno()).st_size
        self._at = 0
        self._counted = 0
        self._place = "its start"
        """What is being read, for errors."""

    def read(self) -> tuple[dict[str, Any], dict[str, Entry]]:
        """The metadata and the tensors, each by name."""
        self._check_version()
        tensor_count = self._count()
        values: dict[str, Any] = {}
        for _ in range(self._count()):
            key = self._new_name("key", values)
            values[key] = self._values(self._uint32(), 1, nesting=0)[0]
        tensors: dict[str, Entry] = {}
        for _ in range(tensor_count):
            name = self._new_name("tensor", tensors)
            tensors[name] = self._entry()

        alignment = values.get("general.alignment", _DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            raise damaged(self._path, "general.alignment is not a power of two")
        start = self._at + -self._at % alignment
        tensors = {name: entry._replace(offset=start + entry.offset) for name, entry in tensors.items()}
        for name, entry in tensors.items():
            if entry.offset + entry.size > self._size:
                raise damaged(self._path, f"the tensor {name[:80]!r} ends after the file does")
            if entry.offset % max(alignment, 2):  # The kernels read a block's scale as two bytes.
                raise damaged(self._path, f"the tensor {name[:80]!r} is not aligned")
        return values, tensors

    def _check_version(self) -> None:
        if self._bytes(4) != b"GGUF":
            raise self._damaged("no GGUF signature")
        version = self._uint32()
        if version in (2 << 24, 3 << 24):
            raise SetupError(f"{self._path} is big-endian; use the little-endian file")
        if version not in (2, 3):
            raise SetupError(f"{self._path} has GGUF's version {version}; use a file of version 2 or 3")

    def _new_name(self, kind: str, known: dict[str, Any]) -> str:
        self._place = f"the name of {kind} {len(known) + 1}"
        name = self._string()
        self._place = f"the {kind} {name[:80]!r}"
        if name in known:
            raise self._damaged("a name for the second time")
        return name

    def _values(self, kind: int, count: int, nesting: int) -> list[Any]:
        if kind in _SCALARS:
            form = struct.Struct(f"<{count}{_SCALARS[kind]}")
            return list(form.unpack(self._bytes(form.size)))
        if kind == _STRING:
            return [self._string() for _ in range(count)]
        if kind != _ARRAY:
            raise self._damaged(f"the unknown value type {kind}")
        if nesting == _MAX_NESTING:
            raise self._damaged("arrays that are nested too deeply")
        return [self._values(self._uint32(), self._count(), nesting + 1) for _ in range(count)]

    def _entry(self) -> Entry:
        import gguf

        dimensions = self._uint32()
        if not 0 < dimensions <= _MAX_DIMENSIONS:
            raise self._damaged(f"{dimensions} dimensions")
        shape = [self._uint64() for _ in range(dimensions)][::-1]
        number = self._uint32()
        if number not in gguf.GGML_QUANT_SIZES:
            raise SetupError(
                f"{self._place} in {self._path} has the unknown type {number}; use a Q8_0 or Q4_0 file"
            )
        kind = gguf.GGMLQuantizationType(number)
        block_weights, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        if 0 in shape or shape[-1] % block_weights:
            raise self._damaged(f"the shape {shape}, which {kind.name} cannot have")
        return Entry(kind.name, block_weights, block_bytes, shape, self._uint64())

    def _count(self) -> int:
        count = self._uint64()
        self._counted += count
        if self._counted > _MAX_COUNT:
            raise self._damaged(f"a count of {count:,}")
        return count

    def _string(self) -> str:
        try:
            return self._bytes(self._uint64()).decode()
        except UnicodeDecodeError:
            raise self._damaged("text that is not UTF-8") from None

    def _uint32(self) -> int:
        return int.from_bytes(self._bytes(4), "little")

    def _uint64(self) -> int:
        return int.from_bytes(self._bytes(8), "little")

    def _bytes(self, count: int) -> bytes:
        self._at += count
        if self._at > _MAX_HEADER_BYTES:
            raise self._damaged(f"a header of over {_MAX_HEADER_BYTES >> 20} MiB")
        if self._at > self._size or len(data := self._file.read(count)) < count:
            raise self._damaged("the end of the file")
        return data

    def _damaged(self, found: str) -> SetupError:
        return damaged(self._path, f"{found}, in {self._place}")
