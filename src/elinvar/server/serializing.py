"""JSON and server-sent events, written in small pieces, so that no reply is ever whole in memory."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias, TypeVar

import msgspec

Json: TypeAlias = dict[str, Any]
Pieces: TypeAlias = Iterator[bytes]

CHUNK_BYTES = 1 << 16
_SCALARS_PER_PIECE = 1024

_T = TypeVar("_T")

encode = msgspec.json.Encoder().encode


class Encoded:
    """A value that is JSON already, such as a part of the request that a reply repeats."""

    def __init__(self, value: object) -> None:
        self.data = encode(value)


class LazyList:
    """A JSON array whose items are made as it is written. It can be written once."""

    def __init__(self, items: Iterable[Any], per_piece: int = 1) -> None:
        self._items = iter(items)
        self._per_piece = per_piece

    def pieces(self) -> Pieces:
        separator = b""
        yield b"["
        while batch := list(itertools.islice(self._items, self._per_piece)):
            yield separator
            separator = b","
            if len(batch) == 1:
                yield from json_pieces(batch[0])
            else:
                yield encode(batch)[1:-1]
        yield b"]"


def lazy(items: Iterable[_T], count: int) -> LazyList | list[_T]:
    """A JSON array of `count` items. One of a single item, as in a stream, is quicker as a list."""
    return LazyList(items) if count > 1 else list(items)


def scalars(items: Iterable[_T], count: int) -> LazyList | list[_T]:
    """A JSON array of `count` small items, none of which holds anything lazy."""
    return LazyList(items, _SCALARS_PER_PIECE) if count > _SCALARS_PER_PIECE else list(items)


def json_pieces(value: object) -> Pieces:
    """The JSON of a value, whose dictionaries and lists may hold `LazyList` and `Encoded`."""
    if isinstance(value, LazyList):
        yield from value.pieces()
    elif isinstance(value, Encoded):
        yield from sliced(value.data)
    elif isinstance(value, dict | list):
        try:
            whole = encode(value)
        except TypeError:  # It holds one of the two.
            yield from _members(value) if isinstance(value, dict) else LazyList(value).pieces()
        else:
            yield whole
    else:
        yield encode(value)


def sse(content: object) -> Pieces:
    """One server-sent event."""
    yield b"data: "
    yield from json_pieces(content)
    yield b"\n\n"


def named_sse(kind: str, **content: object) -> Pieces:
    """A server-sent event whose kind is both its name and its "type"."""
    yield f"event: {kind}\n".encode()
    yield from sse({"type": kind, **content})


def sliced(data: bytes | bytearray) -> Pieces:
    for start in range(0, len(data), CHUNK_BYTES):
        yield bytes(data[start : start + CHUNK_BYTES])


def chunks(pieces: Iterable[bytes]) -> Pieces:
    """The pieces, joined until each is worth a write."""
    chunk = bytearray()
    for piece in pieces:
        chunk += piece
        if len(chunk) >= CHUNK_BYTES:
            yield bytes(chunk)
            chunk.clear()
    if chunk:
        yield bytes(chunk)


def _members(value: Json) -> Pieces:
    separator = b"{"
    for key, member in value.items():
        yield separator + encode(key) + b":"
        yield from json_pieces(member)
        separator = b","
    yield b"}"
