"""gRPC mechanics that the services share: decoding, the API key, and errors as statuses."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Collection, Mapping
from contextlib import ExitStack, aclosing
from typing import Any, TypeAlias

import grpc

from elinvar.server.calls import REQUEST_ID, begin_call
from elinvar.server.connections import UNREAD_TIMEOUTS
from elinvar.server.errors import CANCELLED, ApiError, as_api_error
from elinvar.server.preparer import LARGE_BODY_BYTES
from elinvar.server.protos import POOL, decode, message_class
from elinvar.server.refusals import record_refusal
from elinvar.server.rpc_connection import RpcConnection
from elinvar.server.service import Service

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"

# A large reply gets time for a link as slow as this.
_SLOW_BYTES_PER_SECOND = 100_000
_STATUSES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    404: grpc.StatusCode.NOT_FOUND,
    408: grpc.StatusCode.DEADLINE_EXCEEDED,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    CANCELLED: grpc.StatusCode.CANCELLED,
    501: grpc.StatusCode.UNIMPLEMENTED,
    503: grpc.StatusCode.UNAVAILABLE,
}


def service_handler(
    service: Service,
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
        key: _method_handler(service, described[key], method, key in public, key in raw)
        for key, method in methods.items()
    }
    return grpc.method_handlers_generic_handler(name, handlers)


def _method_handler(
    service: Service, described: Any, method: Callable[[Any, Context], Any], public: bool, raw: bool
) -> Any:
    request_class = message_class(described.input_type)
    reply_class = message_class(described.output_type)

    def read(data: bytes) -> Any:
        if raw:
            return data
        if len(data) > LARGE_BODY_BYTES:
            raise ApiError(400, f"{described.name} takes a message of at most {LARGE_BODY_BYTES} bytes")
        return decode(request_class, data)

    async def answer(connection: RpcConnection, context: Context) -> None:
        if described.client_streaming:
            with ExitStack() as serving:
                requests = (read(each) async for each in _stream(connection, context, serving))
                await _write_all(service, context, method(requests, context), reply_class)
            return
        data = await connection.read(context, is_only=True)
        if data is None:
            raise ApiError(400, "the call has no message, or one that is too large (--max-body-bytes)")
        with connection.serving():
            if described.server_streaming:
                await _write_all(service, context, method(read(data), context), reply_class)
            else:
                await _write(service, context, reply_class(**await method(read(data), context)))

    return _guarded(service, f"/{described.containing_service.full_name}/{described.name}", answer, public)


class UnknownMethods(grpc.GenericRpcHandler):
    """The last of a server's handlers. It refuses as gRPC would, and logs it."""

    def __init__(self, service: Service) -> None:
        self._service = service

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> Any:
        async def refuse(connection: RpcConnection, context: Context) -> None:
            raise ApiError(501, "the server has no such method")

        return _guarded(self._service, handler_call_details.method, refuse, public=True)


def _guarded(
    service: Service, route: str, answer: Callable[[RpcConnection, Context], Awaitable[None]], public: bool
) -> Any:
    """The handler of one method.

    To gRPC each is a stream both ways, which is the same on the wire. Otherwise it would read a whole
    message before the key is checked, and wait for ever for one that never comes.
    """

    async def handle(messages: object, context: Context) -> None:
        metadata = context.invocation_metadata() or ()
        call = begin_call(route, None, metadata)
        try:
            connection = RpcConnection.of(context.peer())
            call.client = connection.client
            if call.request_id:
                await context.send_initial_metadata([(REQUEST_ID, call.request_id)])
            if not public:
                service.authorize(metadata)
            await answer(connection, context)
        except Exception as error:
            failure = as_api_error(error)
            record_refusal(service, failure)
            await _abort(context, failure)

    return grpc.stream_stream_rpc_method_handler(handle)


async def _abort(context: Context, error: ApiError) -> None:
    try:
        await context.abort(_STATUSES.get(error.status, grpc.StatusCode.INTERNAL), error.message)
    except grpc.aio.InternalError:
        # The client has gone. gRPC would log anything else as a failure of the server.
        raise asyncio.CancelledError from None


async def _stream(connection: RpcConnection, context: Context, serving: ExitStack) -> AsyncIterator[bytes]:
    """A stream's messages. From the first on, it counts as being served."""
    data = await connection.read(context, is_only=False)
    if data is not None:
        serving.enter_context(connection.serving())
    while data is not None:
        yield data
        data = await connection.read(context, is_only=False)


async def _write_all(
    service: Service, context: Context, replies: AsyncGenerator[Any, None], reply_class: Any
) -> None:
    async with aclosing(replies):
        async for reply in replies:
            await _write(service, context, reply_class(**reply))


async def _write(service: Service, context: Context, reply: Any) -> None:
    data = reply.SerializeToString()
    seconds = UNREAD_TIMEOUTS * service.options.client_timeout + len(data) / _SLOW_BYTES_PER_SECOND
    try:
        async with asyncio.timeout(seconds):
            await context.write(data)
    except TimeoutError:
        raise ApiError(408, "the client has stopped reading (--client-timeout)") from None
    except Exception as error:  # gRPC has no public type for a client that has gone.
        raise ApiError(CANCELLED, "the client has gone") from error
