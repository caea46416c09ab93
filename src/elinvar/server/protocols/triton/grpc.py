"""The GRPCInferenceService."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Any

import grpc

from elinvar.errors import RequestError
from elinvar.server.errors import CANCELLED, ApiError, as_api_error, raise_if_failed
from elinvar.server.http import Json
from elinvar.server.protocols.triton import codec, models
from elinvar.server.protocols.triton.inference import Inference, LiveRequests, Outputs
from elinvar.server.refusals import record_refusal
from elinvar.server.rpc import Context, service_handler
from elinvar.server.service import Service

_CONTENTS = {
    "BOOL": "bool_contents",
    "BYTES": "bytes_contents",
    "INT64": "int64_contents",
    "UINT64": "uint64_contents",
    "FP32": "fp32_contents",
    "FP64": "fp64_contents",
    **dict.fromkeys(["INT8", "INT16", "INT32"], "int_contents"),
    **dict.fromkeys(["UINT8", "UINT16", "UINT32"], "uint_contents"),
}
# Responses that one stream may have waiting for a client that is not reading.
_BACKLOG = 64


def triton_handler(service: Service, live: LiveRequests) -> grpc.GenericRpcHandler:
    def answering(reply: Any) -> Any:
        async def method(message: Any, context: Context) -> Any:
            return reply(message)

        return method

    async def infer(message: Any, context: Context) -> Json:
        inference = _decode(service, message)
        if inference.is_stop:
            live.cancel(message.id)
            return _response(message, {})
        live.add(inference)
        with await inference.start(may_stream=False) as subscription:
            async for arrived in subscription:
                for _, event in arrived:
                    raise_if_failed(event)
        return _response(message, inference.gathered(subscription))

    methods = {
        "ServerLive": answering(lambda _: {"live": not service.engine.failed}),
        "ServerReady": answering(lambda _: {"ready": service.healthy}),
        "ModelReady": answering(
            lambda m: {"ready": service.healthy and m.name in models.MODELS and m.version in ("", "1")}
        ),
        "ServerMetadata": answering(lambda _: models.SERVER_METADATA),
        "ModelMetadata": answering(lambda m: models.find_model(m.name, m.version).metadata()),
        "ModelConfig": answering(
            lambda m: {"config": models.find_model(m.name, m.version).config(service.limits.max_prompts)}
        ),
        "RepositoryIndex": answering(lambda _: {"models": models.repository_index(service.healthy)}),
        "ModelInfer": infer,
        "ModelStreamInfer": lambda messages, context: _Stream(service, live, context).replies(messages),
    }
    return service_handler(
        service, "inference.GRPCInferenceService", methods, public={"ServerLive", "ServerReady", "ModelReady"}
    )


class _Stream:
    """Many requests on one call. Each runs by itself, and ends with exactly one final flag."""

    def __init__(self, service: Service, live: LiveRequests, context: Context) -> None:
        self._service = service
        self._live = live
        self._errors_end_stream = any(
            (key, value) == ("triton_grpc_error", "true")
            for key, value in context.invocation_metadata() or ()
        )
        self._replies: asyncio.Queue[Json | ApiError | None] = asyncio.Queue(_BACKLOG)
        self._running: dict[asyncio.Task[None], Inference] = {}

    async def replies(self, messages: AsyncIterator[Any]) -> AsyncGenerator[Json, None]:
        reader = asyncio.create_task(self._read(messages))
        try:
            while (reply := await self._replies.get()) is not None:
                if isinstance(reply, ApiError):
                    raise reply
                yield reply
        finally:
            for task in (reader, *self._running):
                task.cancel()

    async def _read(self, messages: AsyncIterator[Any]) -> None:
        try:
            async for message in messages:
                await self._accept(message)
                # A client that sends without reading is made to wait.
                while len(self._running) > self._service.capacity:
                    await asyncio.wait(self._running, return_when=asyncio.FIRST_COMPLETED)
        except ApiError as error:
            await self._replies.put(error)
            return
        # A client may close its half and still wait for the rest.
        if self._running:
            await asyncio.wait(self._running)
        await self._replies.put(None)

    async def _accept(self, message: Any) -> None:
        try:
            inference = _decode(self._service, message)
            if not inference.is_stop:
                self._live.add(inference)
                task = asyncio.create_task(self._answer(message, inference))
                self._running[task] = inference
                task.add_done_callback(self._running.pop)
            # A request that is stopped on this stream gives the id its final flag itself.
            elif set(self._live.cancel(message.id)).isdisjoint(self._running.values()):
                await self._replies.put({"infer_response": _response(message, {}, final=True)})
        except Exception as error:
            await self._fail(message, as_api_error(error))

    async def _answer(self, message: Any, inference: Inference) -> None:
        try:
            async with aclosing(inference.responses(await inference.start(may_stream=True))) as responses:
                async for outputs, final in responses:
                    await self._replies.put({"infer_response": _response(message, outputs, final)})
                    # Requests that have several tokens waiting take turns, one token each.
                    await asyncio.sleep(0)
        except Exception as error:
            inference.finished = True
            await self._fail(message, as_api_error(error))

    async def _fail(self, message: Any, error: ApiError) -> None:
        reply = {"infer_response": _response(message, {}, final=True)}
        if error.status == CANCELLED:
            await self._replies.put(reply)
        elif self._errors_end_stream:
            await self._replies.put(error)
        else:
            record_refusal(self._service, error)
            await self._replies.put(reply | {"error_message": error.message})


def _decode(service: Service, message: Any) -> Inference:
    model = models.find_model(message.model_name, message.model_version)
    raw = message.raw_input_contents
    if raw and len(raw) != len(message.inputs):
        raise RequestError("raw_input_contents", f"has {len(raw)} entries for {len(message.inputs)} inputs")
    decoded = {}
    for index, given in enumerate(message.inputs):
        name = given.name[:100]
        shape = list(given.shape)
        if name in decoded:
            raise RequestError(name, "is given twice")
        if raw:
            decoded[name] = codec.from_raw(name, given.datatype, shape, raw[index])
        else:
            values = list(getattr(given.contents, _CONTENTS.get(given.datatype, "fp32_contents")))
            decoded[name] = codec.from_values(name, given.datatype, shape, values)
    return Inference(service, model, message.id, decoded, [output.name for output in message.outputs])


def _response(message: Any, outputs: Outputs, final: bool | None = None) -> Json:
    return {
        "model_name": message.model_name,
        "model_version": "1",
        "id": message.id,
        "parameters": {} if final is None else {"triton_final_response": {"bool_param": final}},
        "outputs": [
            {"name": name, "datatype": codec.datatype_of(tensor), "shape": tensor.shape}
            for name, tensor in outputs.items()
        ],
        "raw_output_contents": [codec.to_raw(tensor) for tensor in outputs.values()],
    }
