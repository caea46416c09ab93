"""HTTP mechanics that the protocols share: bodies, routes, and clients that go away."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing
from typing import Any, TypeAlias, TypeVar

import msgspec
import pydantic
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from elinvar.api.errors import ApiError, as_api_error
from elinvar.api.service import Service
from elinvar.engine.events import Event
from elinvar.engine.outputs import CompletionOutput, RequestOutput
from elinvar.engine.subscription import Subscription
from elinvar.errors import RequestError

Json: TypeAlias = dict[str, Any]
Handler: TypeAlias = Callable[[Service, Request], Awaitable[Response]]
RenderError: TypeAlias = Callable[[ApiError], Response]

_CLIENT_CLOSED = 499
_encode = msgspec.json.Encoder().encode


class Body(pydantic.BaseModel):
    """A request's JSON. Unknown fields are ignored, and no type is converted to another."""

    model_config = pydantic.ConfigDict(strict=True, defer_build=True)


_Body = TypeVar("_Body", bound=Body)


def route(service: Service, method: str, path: str, handler: Handler, render_error: RenderError) -> Route:
    async def endpoint(http: Request) -> Response:
        try:
            return await handler(service, http)
        except ClientDisconnect:
            return Response(status_code=_CLIENT_CLOSED)
        except Exception as error:
            return render_error(as_api_error(error))

    return Route(path, endpoint, methods=[method])


async def read_bytes(service: Service, http: Request) -> bytes:
    limit = service.limits.max_body_bytes
    too_large = ApiError(413, f"the body is larger than {limit} bytes (--max-body-bytes)")
    if int(http.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    async for part in http.stream():
        body += part
        if len(body) > limit:
            raise too_large
    return bytes(body)


def parse(kind: type[_Body], data: bytes) -> _Body:
    try:
        return kind.model_validate_json(data.removeprefix(b"\xef\xbb\xbf"))
    except pydantic.ValidationError as invalid:
        error = invalid.errors(include_input=False)[0]
        field = "".join(
            f"[{part}]" if isinstance(part, int) else f".{part[:40]}" for part in error["loc"]
        ).lstrip(".")
        problem = "is required" if error["type"] == "missing" else f"is invalid: {error['msg']}"
        raise RequestError(field or "body", problem) from None


async def read_body(service: Service, http: Request, kind: type[_Body]) -> _Body:
    return parse(kind, await read_bytes(service, http))


def json_response(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(_encode(content), status, headers, media_type="application/json")


def sse(content: object) -> bytes:
    return b"data: " + _encode(content) + b"\n\n"


def raise_if_failed(ending: Event | CompletionOutput) -> None:
    if ending.finish_reason == "error":
        raise ApiError(500, f"generation failed: {ending.stop_reason}")
    if ending.finish_reason == "cancelled":
        raise ApiError(_CLIENT_CLOSED, "the request was cancelled")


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
        subscription: Subscription,
        chunks: AsyncGenerator[bytes, None],
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self.status_code = 200
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no", **(headers or {})})
        self._subscription = subscription
        self._chunks = chunks

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(_cancel_on_disconnect(receive, self._subscription))
        try:
            await send(
                {"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers}
            )
            async with aclosing(self._chunks) as chunks:
                async for chunk in chunks:
                    await send({"type": "http.response.body", "body": chunk, "more_body": True})
            await send({"type": "http.response.body"})
        finally:
            watcher.cancel()
            self._subscription.cancel()


async def _cancel_on_disconnect(receive: Receive, subscription: Subscription) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    subscription.cancel()
