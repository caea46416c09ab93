"""In the sandbox: decompresses a body, up to a limit."""

import gzip
import io
import sys
import zlib
from collections.abc import Callable

import brotli  # type: ignore[import-untyped]

from elinvar.errors import RequestError
from elinvar.server.preparation.parsing import Data
from elinvar.server.preparation.served_model import ServedModel

_INCOMPLETE = "the data ends too early"


def plain_size(served: ServedModel, data: Data, codings: list[str], limit: int) -> int:
    return len(plain_bytes(served, data, codings, limit))


def plain_bytes(served: ServedModel, data: Data, codings: list[str], limit: int) -> bytes:
    """Undoes the compressions, and stops at a result that is over the limit."""
    for coding in reversed(codings):
        try:
            data = DECODERS[coding](data, limit + 1)
        except (OSError, EOFError, ValueError, zlib.error, brotli.error) as error:
            raise RequestError("body", f"is not valid {coding}: {error}") from None
        if len(data) > limit:
            break
    return bytes(data)


def has_zlib_header(data: Data) -> bool:
    return len(data) >= 2 and data[0] & 0x0F == zlib.DEFLATED and int.from_bytes(data[:2]) % 31 == 0


def _gzip(data: Data, most: int) -> bytes:
    with gzip.open(io.BytesIO(data)) as file:
        return file.read(most)


def _deflate(data: Data, most: int) -> bytes:
    # The standard asks for zlib's wrapper, which the deflaters of .NET and PHP leave out.
    decoder = zlib.decompressobj(zlib.MAX_WBITS if has_zlib_header(data) else -zlib.MAX_WBITS)
    plain = decoder.decompress(data, most)
    if len(plain) < most and not decoder.eof:
        raise EOFError(_INCOMPLETE)
    if decoder.unused_data:
        raise ValueError("other bytes follow the data")
    return plain


def _zstd(data: Data, most: int) -> bytes:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd

    try:
        with zstd.open(io.BytesIO(data)) as file:
            return file.read(most)
    except zstd.ZstdError as error:
        raise ValueError(error) from None


def _brotli(data: Data, most: int) -> bytes:
    decoder = brotli.Decompressor()
    plain: bytes = decoder.process(data, output_buffer_limit=most)
    if len(plain) < most and not decoder.is_finished():
        raise EOFError(_INCOMPLETE)
    return plain


DECODERS: dict[str, Callable[[Data, int], bytes]] = {
    "gzip": _gzip,
    "deflate": _deflate,
    "zstd": _zstd,
    "br": _brotli,
}
"""Each gives the whole result, or stops once it has so many bytes."""
