"""HTTP mechanics that the protocols share: bodies, routes, and clients that go away."""

import asyncio
import time
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any, TypeAlias, TypeVar

import msgspec
import numpy as np
import pydantic
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from elinvar.errors import RequestError
from elinvar.frontend.subscription import Subscription
from elinvar.request.outputs import RequestOutput
from elinvar.server.errors import ApiError, raise_if_failed
from elinvar.server.service import Service

Json: TypeAlias = dict[str, Any]

STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}

# A larger body is parsed in a thread.
_MAX_INLINE_BYTES = 1 << 16
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_encode = msgspec.json.Encoder().encode


class Body(pydantic.BaseModel):
    """A request's JSON. Unknown fields are ignored, and no type is converted to another."""

    model_config = pydantic.ConfigDict(strict=True, defer_build=True)


_Body = TypeVar("_Body", bound=Body)


async def read_bytes(service: Service, http: Request) -> bytes:
    """The body, within the size limit. It is kept, so that a second handler can read it too."""
    if (known := http.scope.get("elinvar.body")) is not None:
        return bytes(known)
    limit = service.limits.max_body_bytes
    too_large = ApiError(413, f"the body is larger than {limit} bytes (--max-body-bytes)")
    if int(http.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    async for part in http.stream():
        body += part
        if len(body) > limit:
            raise too_large
    data = bytes(body)
    http.scope["elinvar.body"] = data
    return data


async def parse(service: Service, kind: type[_Body], data: bytes) -> _Body:
    if len(data) > _MAX_INLINE_BYTES:
        return await asyncio.to_thread(parse_now, service, kind, data)
    return parse_now(service, kind, data)


def parse_now(service: Service, kind: type[_Body], data: bytes) -> _Body:
    """Parses JSON in this thread. Its first fault becomes a `RequestError` that names the field."""
    if data.count(b"[") + data.count(b"{") > service.limits.max_json_depth:
        service.limits.check("max_json_depth", "body", _depth(data))
    try:
        return kind.model_validate_json(data.removeprefix(b"\xef\xbb\xbf"))
    except pydantic.ValidationError as invalid:
        error = invalid.errors(include_input=False)[0]
        field = "".join(
            f"[{part}]" if isinstance(part, int) else f".{part[:40]}" for part in error["loc"]
        ).lstrip(".")
        problem = "is required" if error["type"] == "missing" else f"is invalid: {error['msg']}"
        raise RequestError(field or "body", problem) from None


def _depth(data: bytes) -> int:
    """How deeply brackets nest outside strings."""
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    outside = marks[~np.logical_xor.accumulate(marks == ord('"'))]
    steps = np.isin(outside, list(b"[{")).astype(np.int8) - np.isin(outside, list(b"]}"))
    return int(steps.cumsum(dtype=np.int32).max(initial=0))


async def read_body(service: Service, http: Request, kind: type[_Body]) -> _Body:
    return await parse(service, kind, await read_bytes(service, http))


def json_response(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(_encode(content), status, headers, media_type="application/json")


def sse(content: object) -> bytes:
    """One server-sent event."""
    return b"data: " + _encode(content) + b"\n\n"


def named_sse(kind: str, **content: object) -> bytes:
    """A server-sent event whose kind is both its name and its "type"."""
    return f"event: {kind}\n".encode() + sse({"type": kind, **content})


async def collect(http: Request, subscription: Subscription) -> list[RequestOutput]:
    """Waits for every sample to succeed. A client that goes away cancels them."""
    watcher = asyncio.create_task(_cancel_on_disconnect(http.receive, subscription))
    try:
        with subscription:
            async for events in subscription:
                for _, event in events:
                    raise_if_failed(event)
    finally:
        watcher.cancel()
    return subscription.outputs


class EventStream(Response):
    """Server-sent events. However it ends, the subscription does not outlive it."""

    media_type = "text/event-stream"

    def __init__(
        self,
        service: Service,
        subscription: Subscription,
        chunks: AsyncGenerator[bytes, None],
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self.status_code = 200
        self.init_headers({**STREAM_HEADERS, **(headers or {})})
        self._subscription = subscription
        self._chunks = chunks
        self._keep_alive = service.options.keep_alive_seconds
        self._last_sent = time.monotonic()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(_cancel_on_disconnect(receive, self._subscription))
        pinger = asyncio.create_task(self._ping(send))
        try:
            with self._subscription:
                await self._send_chunks(send)
            pinger.cancel()
            await send({"type": "http.response.body"})
        finally:
            watcher.cancel()
            pinger.cancel()

    async def _send_chunks(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        async with aclosing(self._chunks) as chunks:
            async for chunk in chunks:
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
                self._last_sent = time.monotonic()

    async def _ping(self, send: Send) -> None:
        while True:
            await asyncio.sleep(self._last_sent + self._keep_alive - time.monotonic())
            if time.monotonic() >= self._last_sent + self._keep_alive:
                await send({"type": "http.response.body", "body": b": keep-alive\n\n", "more_body": True})
                self._last_sent = time.monotonic()


async def _cancel_on_disconnect(receive: Receive, subscription: Subscription) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    subscription.cancel()
