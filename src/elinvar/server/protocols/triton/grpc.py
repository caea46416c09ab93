"""The GRPCInferenceService."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing
from typing import Any

import grpc

from elinvar.errors import ElinvarError
from elinvar.server.calls import current_model
from elinvar.server.errors import CANCELLED, ApiError, as_api_error
from elinvar.server.protocols.triton import codec, models
from elinvar.server.protocols.triton.inference import Inference, LiveRequests
from elinvar.server.protocols.triton.models import Model
from elinvar.server.protocols.triton.outputs import Outputs
from elinvar.server.protocols.triton.read_grpc import Identity, read_identity, read_message
from elinvar.server.protocols.triton.reading import Prepared
from elinvar.server.protocols.triton.repository import Repository
from elinvar.server.refusals import record_refusal
from elinvar.server.rpc import Context, is_trusted, model_in, service_handler
from elinvar.server.serializing import Json
from elinvar.server.server import Server
from elinvar.server.service import Service

# Responses that one stream may have waiting for a client that is not reading.
_BACKLOG = 64


def triton_handler(server: Server, live: LiveRequests) -> grpc.GenericRpcHandler:
    def answering(reply: Callable[[Any, Repository], object]) -> Any:
        async def method(message: Any, context: Context) -> Any:
            return reply(message, _repository(server, context))

        return method

    def described(message: Any, repository: Repository) -> Model:
        repository.find(message.name, message.version)
        return models.model_named(message.name)

    async def infer(data: bytes, context: Context) -> Json:
        with live.preparing() as stopped_ids:
            service, prepared = await _prepare(server, context, data)
        if prepared.is_stop:
            live.cancel(prepared.id)
            return _response(prepared, {})
        inference = live.start(service, prepared, stopped_ids, may_stream=False)
        await inference.generation.collect()
        return await inference.generation.aside(_response, prepared, await inference.gathered())

    methods = {
        "ServerLive": answering(lambda *_: {"live": not server.failed}),
        "ServerReady": answering(lambda *_: {"ready": server.healthy}),
        "ModelReady": answering(lambda m, repository: {"ready": repository.is_ready(m.name, m.version)}),
        "ServerMetadata": answering(lambda *_: models.SERVER_METADATA),
        "ModelMetadata": answering(lambda m, repository: described(m, repository).metadata()),
        "ModelConfig": answering(
            lambda m, repository: {"config": described(m, repository).config(server.limits.max_prompts)}
        ),
        "RepositoryIndex": answering(lambda _, repository: {"models": repository.index()}),
        "ModelInfer": infer,
        "ModelStreamInfer": lambda messages, context: _Stream(server, live, context).replies(messages),
    }
    return service_handler(
        server,
        "inference.GRPCInferenceService",
        methods,
        public={"ServerLive", "ServerReady", "ModelReady"},
        raw={"ModelInfer", "ModelStreamInfer"},
    )


def _repository(server: Server, context: Context) -> Repository:
    return Repository(server, model_in(context), is_trusted(server, context))


async def _prepare(server: Server, context: Context, data: bytes) -> tuple[Service, Prepared]:
    """With one model, the message is read only once, and its reader checks the name."""
    if server.has_choices:
        current_model.set(None)
        identity = await server.first.inspect(read_identity, data)
        service = _repository(server, context).find(identity.model_name, identity.model_version)
    else:
        service = server.find(None, "generate")
    return service, await service.prepare(read_message, data)


class _Stream:
    """Many requests on one call. Each runs by itself, and ends with exactly one final flag."""

    def __init__(self, server: Server, live: LiveRequests, context: Context) -> None:
        self._server = server
        self._context = context
        self._live = live
        self._errors_end_stream = any(
            (key, value) == ("triton_grpc_error", "true")
            for key, value in context.invocation_metadata() or ()
        )
        self._replies: asyncio.Queue[Json | ApiError | None] = asyncio.Queue(_BACKLOG)
        self._running: dict[asyncio.Task[None], Inference] = {}

    async def replies(self, messages: AsyncIterator[bytes]) -> AsyncGenerator[Json, None]:
        reader = asyncio.create_task(self._read(messages))
        try:
            while (reply := await self._replies.get()) is not None:
                if isinstance(reply, ApiError):
                    raise reply
                yield reply
        finally:
            for task in (reader, *self._running):
                task.cancel()
            # A task that is cancelled before it starts cleans nothing up.
            for inference in self._running.values():
                inference.generation.subscription.close()

    async def _read(self, messages: AsyncIterator[bytes]) -> None:
        try:
            async for message in messages:
                await self._accept(message)
                # A client that sends without reading is made to wait.
                while len(self._running) > self._server.capacity:
                    await asyncio.wait(self._running, return_when=asyncio.FIRST_COMPLETED)
        except ElinvarError as error:
            await self._replies.put(as_api_error(error))
            return
        # A client may close its half and still wait for the rest.
        if self._running:
            await asyncio.wait(self._running)
        await self._replies.put(None)

    async def _accept(self, data: bytes) -> None:
        try:
            with self._live.preparing() as stopped_ids:
                service, prepared = await _prepare(self._server, self._context, data)
            if not prepared.is_stop:
                inference = self._live.start(service, prepared, stopped_ids, may_stream=True)
                task = asyncio.create_task(self._answer(inference))
                self._running[task] = inference
                task.add_done_callback(self._running.pop)
            # A request that is stopped on this stream gives the id its final flag itself.
            elif set(self._live.cancel(prepared.id)).isdisjoint(self._running.values()):
                await self._replies.put({"infer_response": _response(prepared, {}, final=True)})
        except Exception as error:
            # If not even this can be read, the stream ends.
            identity = await self._server.first.read(read_identity, data)
            await self._fail(identity, as_api_error(error))

    async def _answer(self, inference: Inference) -> None:
        prepared = inference.prepared
        try:
            async with aclosing(inference.responses()) as responses:
                async for outputs, final in responses:
                    await self._replies.put({"infer_response": _response(prepared, outputs, final)})
                    # Requests that have several tokens waiting take turns, one token each.
                    await asyncio.sleep(0)
        except Exception as error:
            inference.finished = True
            await self._fail(prepared, as_api_error(error))

    async def _fail(self, request: Prepared | Identity, error: ApiError) -> None:
        reply = {"infer_response": _response(request, {}, final=True)}
        if error.status == CANCELLED:
            await self._replies.put(reply)
        elif self._errors_end_stream:
            await self._replies.put(error)
        else:
            record_refusal(self._server.metrics, error)
            await self._replies.put(reply | {"error_message": error.message})


def _response(request: Prepared | Identity, outputs: Outputs, final: bool | None = None) -> Json:
    return {
        "model_name": request.model_name,
        "model_version": "1",
        "id": request.id,
        "parameters": {} if final is None else {"triton_final_response": {"bool_param": final}},
        "outputs": [
            {"name": name, "datatype": codec.datatype_of(tensor), "shape": tensor.shape}
            for name, tensor in outputs.items()
        ],
        "raw_output_contents": [codec.to_raw(tensor) for tensor in outputs.values()],
    }
