"""HTTP mechanics that the protocols share: bodies, replies, and clients that go away."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable, Mapping
from contextlib import aclosing
from typing import Any, ParamSpec, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from elinvar.frontend.answers import Answer
from elinvar.server.compression import decompress, http_codings
from elinvar.server.errors import ApiError
from elinvar.server.generation import Generation
from elinvar.server.preparation.outline import Outline, read_outline
from elinvar.server.preparation.parsing import Data
from elinvar.server.preparation.preparer import Reader
from elinvar.server.serializing import CHUNK_BYTES, Pieces, chunks, encode, sliced
from elinvar.server.service import Service

_P = ParamSpec("_P")
_T = TypeVar("_T")

STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
JSON = "application/json"

# A reply of up to about this size is sent at once, with its length.
_WHOLE_BYTES = 1 << 20
_HELD_BODY = "elinvar.body"
_OUTLINE = "elinvar.outline"


async def prepare(
    service: Service, http: Request, reader: Reader[_P, _T], /, *arguments: _P.args, **named: _P.kwargs
) -> _T:
    """What the reader makes of the body, in the sandbox. A client that goes away stops that."""
    data = http.scope.pop(_HELD_BODY, None)
    if data is None:
        data = await _read_bytes(service, http)
    return await while_connected(http.receive, service.prepare(reader, data, *arguments, **named))


async def inspect(
    service: Service, http: Request, reader: Reader[_P, _T], /, *arguments: _P.args, **named: _P.kwargs
) -> _T:
    """Like `prepare`, for a request that needs no place in a model's queue."""
    data = await _read_bytes(service, http)
    return await while_connected(http.receive, service.inspect(reader, data, *arguments, **named))


async def outline(service: Service, http: Request) -> Outline:
    """What decides who reads the body. Any service can tell, and the body is kept for `prepare`."""
    if _OUTLINE not in http.scope:
        data = await _read_bytes(service, http)
        http.scope[_OUTLINE] = await while_connected(http.receive, service.inspect(read_outline, data))
        http.scope[_HELD_BODY] = data
    found: Outline = http.scope[_OUTLINE]
    return found


async def _read_bytes(service: Service, http: Request) -> Data:
    """The body, decompressed."""
    codings = http_codings(
        http.headers.getlist("content-encoding") + http.headers.getlist("transfer-encoding")
    )
    data = await _receive_body(service, http)
    if not codings:
        return data
    limit = service.limits.max_body_bytes
    plain = await while_connected(http.receive, decompress(service, data, codings, limit))
    if plain is None:
        raise ApiError(413, f"the decompressed body is larger than {limit} bytes (--max-body-bytes)")
    return plain


async def _receive_body(service: Service, http: Request) -> bytearray:
    limit = service.limits.max_body_bytes
    too_large = ApiError(413, f"the body is larger than {limit} bytes (--max-body-bytes)")
    if int(http.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    with service.admission.holding() as hold:
        async for part in http.stream():
            if len(body) + len(part) > limit:
                raise too_large
            hold(len(body) + len(part))
            body += part
    return body


async def collect(http: Request, generation: Generation) -> list[Answer]:
    """Waits for every sample to succeed. A client that goes away cancels them."""
    with generation:
        return await while_connected(http.receive, generation.collect())


def json_response(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """A small reply."""
    return Response(encode(content), status, headers, JSON)


async def encoded_response(service: Service, content: bytes | bytearray) -> Response:
    """A reply of any size, whose JSON a reader has written."""
    return await paced_response(service, sliced(content))


async def paced_response(
    service: Service, pieces: Iterable[bytes], headers: Mapping[str, str] | None = None
) -> Response:
    """A JSON reply of any size, whose pieces are each quick to make."""
    return await _response(service, _paced(pieces), headers, JSON)


async def whole_response(
    service: Service,
    generation: Generation,
    pieces: Pieces,
    headers: Mapping[str, str] | None = None,
    media_type: str = JSON,
) -> Response:
    """A reply of any size, from finished answers. It is written as the client reads it."""

    async def written() -> AsyncGenerator[bytes, None]:
        joined = chunks(pieces)
        while chunk := await generation.aside(next, joined, b""):
            yield chunk
            await _give_way(chunk)

    return await _response(service, written(), headers, media_type)


async def _response(
    service: Service, body: AsyncGenerator[bytes, None], headers: Mapping[str, str] | None, media_type: str
) -> Response:
    start = bytearray()
    with service.admission.answering():
        async for chunk in body:
            start += chunk
            if len(start) > _WHOLE_BYTES:
                return _ChunkedResponse(service, _after(bytes(start), body), headers, media_type)
    return Response(bytes(start), 200, headers, media_type)


async def _after(start: bytes, rest: AsyncGenerator[bytes, None]) -> AsyncGenerator[bytes, None]:
    async with aclosing(rest):
        yield start
        async for chunk in rest:
            yield chunk


async def _paced(pieces: Iterable[bytes]) -> AsyncGenerator[bytes, None]:
    """The pieces in chunks, with a turn for other tasks after each large one."""
    for chunk in chunks(pieces):
        yield chunk
        await _give_way(chunk)


async def _give_way(chunk: bytes) -> None:
    if len(chunk) >= CHUNK_BYTES:
        await asyncio.sleep(0)


class _ChunkedResponse(Response):
    """A body that is made as it is sent, and only while the client is there."""

    def __init__(
        self,
        service: Service,
        body: AsyncGenerator[bytes, None],
        headers: Mapping[str, str] | None,
        media_type: str,
    ) -> None:
        self.status_code = 200
        self.media_type = media_type
        self.init_headers(headers)
        self._service = service
        self._body = body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with self._service.admission.answering():
                await while_connected(receive, self._send_all(send))
        except ClientDisconnect:
            return

    async def _send_all(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        await self._send_body(send)
        await send({"type": "http.response.body"})

    async def _send_body(self, send: Send) -> None:
        async with aclosing(self._body) as body:
            async for chunk in body:
                await self._send_chunk(send, chunk)

    async def _send_chunk(self, send: Send, chunk: bytes) -> None:
        await send({"type": "http.response.body", "body": chunk, "more_body": True})


class EventStream(_ChunkedResponse):
    """Server-sent events. However it ends, the generation does not outlive it."""

    MEDIA_TYPE = "text/event-stream"
    EVENT_END = b"\n\n"

    def __init__(
        self,
        service: Service,
        generation: Generation,
        events: AsyncGenerator[Iterable[bytes], None],
        headers: Mapping[str, str] | None = None,
        keep_alive: Callable[[], Iterable[bytes]] = lambda: [b": keep-alive\n\n"],
    ) -> None:
        """`events` gives runs of whole events, each in pieces. `keep_alive` gives what fills a silence."""
        all_headers = {**STREAM_HEADERS, **(headers or {})}
        super().__init__(service, _paced_runs(events), all_headers, self.MEDIA_TYPE)
        self._generation = generation
        self._keep_alive = keep_alive
        self._last_sent = time.monotonic()
        self._is_between_events = True

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._generation:
            await super().__call__(scope, receive, send)

    async def _send_body(self, send: Send) -> None:
        pinger = asyncio.create_task(self._ping(send))
        try:
            await super()._send_body(send)
        finally:
            pinger.cancel()

    async def _send_chunk(self, send: Send, chunk: bytes) -> None:
        self._is_between_events = False
        await super()._send_chunk(send, chunk)
        self._is_between_events = chunk.endswith(self.EVENT_END)
        self._last_sent = time.monotonic()

    async def _ping(self, send: Send) -> None:
        interval = self._service.options.keep_alive_seconds
        while True:
            await asyncio.sleep(self._last_sent + interval - time.monotonic())
            if time.monotonic() >= self._last_sent + interval:
                if self._is_between_events:
                    await super()._send_chunk(send, b"".join(self._keep_alive()))
                self._last_sent = time.monotonic()


async def _paced_runs(runs: AsyncGenerator[Iterable[bytes], None]) -> AsyncGenerator[bytes, None]:
    async with aclosing(runs):
        async for run in runs:
            for chunk in chunks(run):
                yield chunk
                await _give_way(chunk)


async def while_connected(receive: Receive, work: Coroutine[Any, Any, _T]) -> _T:
    """The work's result. If the client goes away first, it cancels the work and raises."""
    working = asyncio.create_task(work)
    watching = asyncio.create_task(_disconnect(receive))
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        watching.cancel()


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
