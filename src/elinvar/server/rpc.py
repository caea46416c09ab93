"""gRPC mechanics that the services share: decoding, the API key, and errors as statuses."""

from collections.abc import AsyncIterator, Callable, Collection, Mapping
from contextlib import aclosing, asynccontextmanager
from typing import Any, TypeAlias

import grpc
from google.protobuf.message import DecodeError

from elinvar.server.errors import CANCELLED, ApiError, as_api_error
from elinvar.server.protos import POOL, message_class
from elinvar.server.refusals import record_refusal
from elinvar.server.service import Service

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"

_STATUSES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    404: grpc.StatusCode.NOT_FOUND,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    CANCELLED: grpc.StatusCode.CANCELLED,
    503: grpc.StatusCode.UNAVAILABLE,
}


def service_handler(
    service: Service, name: str, methods: Mapping[str, Callable[[Any, Context], Any]], public: Collection[str]
) -> grpc.GenericRpcHandler:
    """The handler of the gRPC service `name`. All but the `public` methods need the API key.

    Methods take messages and give dictionaries of fields; streaming ones are async generators.
    """
    described = POOL.FindServiceByName(name).methods_by_name
    handlers = {
        key: _method_handler(service, described[key], method, key in public)
        for key, method in methods.items()
    }
    return grpc.method_handlers_generic_handler(name, handlers)


def _method_handler(
    service: Service, described: Any, method: Callable[[Any, Context], Any], public: bool
) -> Any:
    request_class = message_class(described.input_type)
    reply_class = message_class(described.output_type)

    def decode(data: bytes) -> Any:
        try:
            return request_class.FromString(data)
        except DecodeError as error:
            raise ApiError(400, f"the request is not a valid message: {error}") from None

    @asynccontextmanager
    async def guarded(context: Context) -> AsyncIterator[None]:
        try:
            if not public:
                service.authorize(context.invocation_metadata() or ())
            yield
        except Exception as error:
            failure = as_api_error(error)
            record_refusal(service, failure)
            await context.abort(_STATUSES.get(failure.status, grpc.StatusCode.INTERNAL), failure.message)

    async def unary(data: bytes, context: Context) -> bytes:
        async with guarded(context):
            return bytes(reply_class(**await method(decode(data), context)).SerializeToString())

    async def streaming(data: Any, context: Context) -> None:
        async with guarded(context):
            request = (decode(each) async for each in data) if described.client_streaming else decode(data)
            async with aclosing(method(request, context)) as replies:
                async for reply in replies:
                    await _write(context, reply_class(**reply).SerializeToString())

    if described.client_streaming:
        return grpc.stream_stream_rpc_method_handler(streaming)
    if described.server_streaming:
        return grpc.unary_stream_rpc_method_handler(streaming)
    return grpc.unary_unary_rpc_method_handler(unary)


async def _write(context: Context, data: bytes) -> None:
    try:
        await context.write(data)
    except Exception as error:  # gRPC has no public type for a client that has gone.
        raise ApiError(CANCELLED, "the client has gone") from error
