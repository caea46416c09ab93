"""A list that holds its items as MessagePack."""

from array import array
from collections.abc import Iterator
from typing import Generic, TypeVar

import msgspec

_T = TypeVar("_T")

_encoder = msgspec.msgpack.Encoder()


class PackedList(Generic[_T]):
    """It takes a tenth of the memory of Python's objects, and gives the garbage collector nothing to walk."""

    def __init__(self, decoder: "msgspec.msgpack.Decoder[_T]") -> None:
        self._decoder = decoder
        self._data = bytearray()
        self._ends = array("Q")

    @property
    def nbytes(self) -> int:
        return len(self._data) + len(self._ends) * self._ends.itemsize

    def append(self, item: _T) -> None:
        _encoder.encode_into(item, self._data, -1)
        self._ends.append(len(self._data))

    def __len__(self) -> int:
        return len(self._ends)

    def __iter__(self) -> Iterator[_T]:
        start = 0
        for end in self._ends:
            yield self._decoder.decode(self._data[start:end])
            start = end
