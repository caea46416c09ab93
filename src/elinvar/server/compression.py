"""Compressed bodies and gRPC messages: which compressions they have, and room for the plain bytes."""

from collections.abc import Iterable

from elinvar.server.errors import ApiError
from elinvar.server.preparation.decompression import DECODERS, has_zlib_header, plain_bytes, plain_size
from elinvar.server.preparation.parsing import Data
from elinvar.server.service import Service

ACCEPTED_CODINGS = ", ".join(DECODERS)

_GZIP_MAGIC = b"\x1f\x8b"
# Some clients give their character set as the encoding, and the HTTP parser has undone chunks.
_NOT_COMPRESSION = ("", "identity", "none", "utf-8", "utf8", "chunked")
_ALIASES = {"x-gzip": "gzip"}
_MAX_CODINGS = 3


def http_codings(headers: Iterable[str]) -> list[str]:
    """The compressions that the values of Content-Encoding and Transfer-Encoding name, in their order."""
    names = [name.strip().lower() for header in headers for name in header.split(",")]
    codings = [_ALIASES.get(name, name) for name in names if name not in _NOT_COMPRESSION]
    for coding in codings:
        if coding not in DECODERS:
            raise ApiError(
                415, f"Content-Encoding {coding[:100]!r} is not supported; these are: {ACCEPTED_CODINGS}"
            )
    if len(codings) > _MAX_CODINGS:
        raise ApiError(415, f"Content-Encoding may list at most {_MAX_CODINGS} compressions")
    return codings


def grpc_codings(message: bytes) -> list[str]:
    """gRPC does not tell whether a message is compressed, but no plain request begins with these bytes.

    To protobuf, gzip's first byte is invalid. zlib's is a number in field 15, which no request has.
    """
    if message.startswith(_GZIP_MAGIC):
        return ["gzip"]
    if message.startswith(b"\x78") and has_zlib_header(message):
        return ["deflate"]
    return []


async def decompress(service: Service, data: Data, codings: list[str], limit: int) -> bytes | None:
    """The plain bytes, or None if they are more than `limit`.

    They are measured first, so that admission has counted them before they reach this process.
    """
    size = await service.inspect(plain_size, data, codings, limit)
    if size > limit:
        return None
    with service.admission.holding() as hold:
        hold(size)
        return await service.inspect(plain_bytes, data, codings, limit)
