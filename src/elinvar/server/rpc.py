"""gRPC mechanics that the services share: decoding, the API key, and errors as statuses."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Collection, Mapping
from contextlib import ExitStack, aclosing
from typing import Any, TypeAlias

import grpc

from elinvar.server.calls import REQUEST_ID, begin_call
from elinvar.server.compression import decompress, grpc_codings
from elinvar.server.connections.accepting import UNREAD_TIMEOUTS
from elinvar.server.connections.grpc import RpcConnection
from elinvar.server.errors import CANCELLED, ApiError, as_api_error
from elinvar.server.picking import MODEL_KEY
from elinvar.server.preparation.preparer import LARGE_BODY_BYTES
from elinvar.server.protos import POOL, decode, message_class
from elinvar.server.refusals import record_refusal
from elinvar.server.server import Server

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"

# A large reply gets time for a link as slow as this.
_SLOW_BYTES_PER_SECOND = 100_000
_RETRY_SECONDS = 0.5
_STATUSES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    404: grpc.StatusCode.NOT_FOUND,
    408: grpc.StatusCode.DEADLINE_EXCEEDED,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    CANCELLED: grpc.StatusCode.CANCELLED,
    501: grpc.StatusCode.UNIMPLEMENTED,
    503: grpc.StatusCode.UNAVAILABLE,
}


def service_handler(
    server: Server,
    name: str,
    methods: Mapping[str, Callable[[Any, Context], Any]],
    public: Collection[str],
    raw: Collection[str],
) -> grpc.GenericRpcHandler:
    """The handler of the gRPC service `name`. All but the `public` methods need the API key.

    Methods take messages and give dictionaries of fields; streaming ones are async generators.
    The `raw` ones take their messages as bytes, for the sandbox to decode.
    """
    described = POOL.FindServiceByName(name).methods_by_name
    handlers = {
        key: _method_handler(server, described[key], method, key in public, key in raw)
        for key, method in methods.items()
    }
    return grpc.method_handlers_generic_handler(name, handlers)


def model_in(context: Context) -> str | None:
    """The name that a call's metadata gives."""
    return next((str(value) for key, value in context.invocation_metadata() or () if key == MODEL_KEY), None)


def is_trusted(server: Server, context: Context) -> bool:
    """Whether a public method's caller has the key, and so may learn the models' names."""
    return server.is_authorized(context.invocation_metadata() or ())


def _method_handler(
    server: Server, described: Any, method: Callable[[Any, Context], Any], public: bool, raw: bool
) -> Any:
    request_class = message_class(described.input_type)
    reply_class = message_class(described.output_type)

    async def read(data: bytes) -> Any:
        limit = server.limits.max_body_bytes if raw else LARGE_BODY_BYTES
        plain: bytes | None = data
        if len(data) <= limit and (codings := grpc_codings(data)):
            plain = await decompress(server.first, data, codings, limit)
        if plain is not None and len(plain) <= limit:
            return plain if raw else decode(request_class, plain)
        if raw:
            raise ApiError(413, f"the decompressed message is larger than {limit} bytes (--max-body-bytes)")
        raise ApiError(400, f"{described.name} takes a message of at most {limit} bytes")

    async def read_when_there_is_room(data: bytes) -> Any:
        """A refusal would end a stream with all of its requests, since this one's id is not yet known."""
        while True:
            try:
                return await read(data)
            except ApiError as error:
                if error.status != 429:
                    raise
            await asyncio.sleep(_RETRY_SECONDS)

    async def unary(connection: RpcConnection, context: Context) -> bytes:
        data = await _only_message(connection, context)
        with connection.serving():
            return bytes(reply_class(**await method(await read(data), context)).SerializeToString())

    async def server_streaming(connection: RpcConnection, context: Context) -> None:
        data = await _only_message(connection, context)
        with connection.serving():
            await _Writer(server, context, reply_class).write_all(method(await read(data), context))

    async def bidirectional(connection: RpcConnection, context: Context) -> None:
        with ExitStack() as serving:
            messages = _stream(connection, context, serving)
            requests = (await read_when_there_is_room(each) async for each in messages)
            await _Writer(server, context, reply_class).write_all(method(requests, context))

    # To gRPC every method takes a stream, which is the same on the wire. Otherwise it would read a whole
    # message before the key is checked, and wait for ever for one that never comes.
    route = f"/{described.containing_service.full_name}/{described.name}"
    if described.client_streaming:
        return grpc.stream_stream_rpc_method_handler(_guarded(server, route, bidirectional, public))
    if described.server_streaming:
        return grpc.stream_stream_rpc_method_handler(_guarded(server, route, server_streaming, public))
    return grpc.stream_unary_rpc_method_handler(_guarded(server, route, unary, public))


class UnknownMethods(grpc.GenericRpcHandler):
    """The last of a server's handlers. It refuses as gRPC would, and logs it."""

    def __init__(self, server: Server) -> None:
        self._server = server

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> Any:
        async def refuse(connection: RpcConnection, context: Context) -> None:
            raise ApiError(501, "the server has no such method")

        handle = _guarded(self._server, handler_call_details.method, refuse, public=True)
        return grpc.stream_stream_rpc_method_handler(handle)


def _guarded(
    server: Server, route: str, answer: Callable[[RpcConnection, Context], Awaitable[Any]], public: bool
) -> Any:
    """Surrounds a method with its request id, the check of the key, and the status of an error."""

    async def handle(messages: object, context: Context) -> Any:
        metadata = context.invocation_metadata() or ()
        call = begin_call(route, None, metadata)
        try:
            connection = RpcConnection.of(context.peer())
            call.client = connection.client
            if call.request_id:
                await context.send_initial_metadata([(REQUEST_ID, call.request_id)])
            if not public:
                server.authorize(metadata)
            return await answer(connection, context)
        except Exception as error:
            failure = as_api_error(error)
            record_refusal(server.metrics, failure)
            await _abort(context, failure)

    return handle


async def _abort(context: Context, error: ApiError) -> None:
    try:
        await context.abort(_STATUSES.get(error.status, grpc.StatusCode.INTERNAL), error.message)
    except grpc.aio.InternalError:
        # The client has gone. gRPC would log anything else as a failure of the server.
        raise asyncio.CancelledError from None


async def _only_message(connection: RpcConnection, context: Context) -> bytes:
    data = await connection.read(context, is_only=True)
    if data is None:
        raise ApiError(400, "the call has no message, or one that is too large (--max-body-bytes)")
    return data


async def _stream(connection: RpcConnection, context: Context, serving: ExitStack) -> AsyncIterator[bytes]:
    """A stream's messages. From the first on, it counts as being served."""
    data = await connection.read(context, is_only=False)
    if data is not None:
        serving.enter_context(connection.serving())
    while data is not None:
        yield data
        data = await connection.read(context, is_only=False)


class _Writer:
    """Writes a call's replies, and gives up on a client that has stopped reading them.

    One timer checks the deadline now and then, since a timer for each token would slow streams.
    """

    def __init__(self, server: Server, context: Context, reply_class: Any) -> None:
        self._context = context
        self._reply_class = reply_class
        self._timeout = server.options.client_timeout
        self._deadline = math.inf
        self._limit = asyncio.timeout(None)

    async def write_all(self, replies: AsyncGenerator[Any, None]) -> None:
        self._check_deadline()
        try:
            async with self._limit, aclosing(replies):
                async for reply in replies:
                    await self._write(self._reply_class(**reply).SerializeToString())
        except TimeoutError:
            raise ApiError(408, "the client has stopped reading (--client-timeout)") from None
        finally:
            self._timer.cancel()

    async def _write(self, data: bytes) -> None:
        seconds = UNREAD_TIMEOUTS * self._timeout + len(data) / _SLOW_BYTES_PER_SECOND
        self._deadline = time.monotonic() + seconds
        try:
            await self._context.write(data)
        except Exception as error:  # gRPC has no public type for a client that has gone.
            raise ApiError(CANCELLED, "the client has gone") from error
        self._deadline = math.inf

    def _check_deadline(self) -> None:
        if time.monotonic() > self._deadline:
            self._limit.reschedule(0)
        else:
            self._timer = asyncio.get_running_loop().call_later(self._timeout, self._check_deadline)
