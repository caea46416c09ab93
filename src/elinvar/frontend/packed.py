"""A list that holds its items as MessagePack."""

from array import array
from collections.abc import Iterator
from typing import Generic, TypeVar

import msgspec

_T = TypeVar("_T")

# Many buffers that keep growing side by side would leave the heap full of holes.
_BLOCK_BYTES = 1 << 13

_encoder = msgspec.msgpack.Encoder()


class PackedList(Generic[_T]):
    """It takes a tenth of the memory of Python's objects, and gives the garbage collector nothing to walk."""

    def __init__(self, decoder: "msgspec.msgpack.Decoder[_T]") -> None:
        self.nbytes = 0
        self._decoder = decoder
        self._sizes = array("I")
        self._full_blocks: list[bytes] = []
        self._last_block = bytearray()

    def append(self, item: _T) -> None:
        data = _encoder.encode(item)
        self._last_block += data
        self._sizes.append(len(data))
        self.nbytes += len(data) + self._sizes.itemsize
        if len(self._last_block) >= _BLOCK_BYTES:
            self._full_blocks.append(bytes(self._last_block))
            self._last_block.clear()

    def __len__(self) -> int:
        return len(self._sizes)

    def __iter__(self) -> Iterator[_T]:
        sizes = iter(self._sizes)
        for block in (*self._full_blocks, bytes(self._last_block)):
            start = 0
            while start < len(block):
                end = start + next(sizes)
                yield self._decoder.decode(block[start:end])
                start = end
