"""The /v2 routes."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from functools import partial
from typing import Any

import msgspec
import pydantic
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from elinvar.errors import RequestError
from elinvar.frontend.subscription import Subscription
from elinvar.server.errors import ApiError
from elinvar.server.http import (
    Body,
    EventStream,
    Json,
    collect,
    json_response,
    parse,
    read_body,
    read_bytes,
    sse,
)
from elinvar.server.protocols.triton import codec, models
from elinvar.server.protocols.triton.inference import Inference, LiveRequests, Outputs
from elinvar.server.protocols.triton.models import Model
from elinvar.server.routing import Handler, routes
from elinvar.server.service import Service

_HEADER_LENGTH = "Inference-Header-Content-Length"


class _Parameters(Body):
    binary_data_size: int | None = None
    binary_data: bool | None = None
    binary_data_output: bool | None = None


class _Input(Body):
    name: str
    datatype: str
    shape: list[int]
    data: list[Any] | None = None
    parameters: _Parameters | None = None


class _WantedOutput(Body):
    name: str
    parameters: _Parameters | None = None


class _InferBody(Body):
    id: str = ""
    inputs: list[_Input]
    outputs: list[_WantedOutput] | None = None
    parameters: _Parameters | None = None


class _GenerateBody(Body):
    """The body of `generate`. Inputs go by their names, at the top or in `parameters`."""

    model_config = pydantic.ConfigDict(extra="allow")

    id: str = ""
    parameters: Json | None = None


def triton_routes(service: Service, live: LiveRequests) -> list[Route]:
    def answering(reply: Callable[[Request], object]) -> Handler:
        async def handler(service: Service, http: Request) -> Response:
            return json_response(reply(http))

        return handler

    table: list[tuple[str, str, Handler]] = [
        ("GET", "/v2", answering(lambda http: models.SERVER_METADATA)),
        ("POST", "/v2/repository/index", answering(lambda http: models.repository_index(service.healthy))),
    ]
    health: list[tuple[str, str, Handler]] = [
        ("GET", "/v2/health/live", _live),
        ("GET", "/v2/health/ready", _ready),
    ]
    for model in ("/v2/models/{model}", "/v2/models/{model}/versions/{version}"):
        health.append(("GET", f"{model}/ready", _ready))
        table += [
            ("GET", model, answering(lambda http: _model(http).metadata())),
            (
                "GET",
                f"{model}/config",
                answering(lambda http: _model(http).config(service.limits.max_prompts)),
            ),
            ("POST", f"{model}/infer", partial(_infer, live)),
            ("POST", f"{model}/generate", partial(_generate, live, False)),
            ("POST", f"{model}/generate_stream", partial(_generate, live, True)),
        ]
    return routes(service, table, _render_error) + routes(service, health, _render_error, public=True)


def _render_error(error: ApiError) -> Response:
    return json_response({"error": error.message}, error.status)


def _model(http: Request) -> Model:
    return models.find_model(http.path_params["model"], http.path_params.get("version", ""))


async def _live(service: Service, http: Request) -> Response:
    if service.engine.failed:
        raise ApiError(503, service.engine.failure)
    return Response()


async def _ready(service: Service, http: Request) -> Response:
    if "model" in http.path_params:
        _model(http)
    if not service.healthy:
        raise ApiError(503, "the server is not ready")
    return Response()


async def _run_once(live: LiveRequests, http: Request, inference: Inference) -> Outputs:
    if inference.is_stop:
        live.cancel(inference.id)
        return {}
    live.add(inference)
    subscription = await inference.start(may_stream=False)
    await collect(http, subscription)
    return inference.gathered(subscription)


async def _infer(live: LiveRequests, service: Service, http: Request) -> Response:
    model = _model(http)
    data = await read_bytes(service, http)
    if http.headers.get("content-encoding", "identity") != "identity":
        raise RequestError("Content-Encoding", "is not supported; send the request uncompressed")
    split = http.headers.get(_HEADER_LENGTH, str(len(data)))
    if not (split.isascii() and split.isdigit() and len(split) < 20 and int(split) <= len(data)):
        raise RequestError(_HEADER_LENGTH, f"must be a number from 0 to the body's {len(data)} bytes")
    body = await parse(service, _InferBody, data[: int(split)])
    wanted = {output.name: output.parameters or _Parameters() for output in body.outputs or ()}
    inference = Inference(service, model, body.id, _read_inputs(body, data[int(split) :]), list(wanted))

    binary_by_default = body.parameters and body.parameters.binary_data_output
    described = []
    binary = b""
    for name, tensor in (await _run_once(live, http, inference)).items():
        output: Json = {"name": name, "datatype": codec.datatype_of(tensor), "shape": tensor.shape}
        as_binary = wanted.get(name, _Parameters()).binary_data
        if as_binary or (as_binary is None and binary_by_default):
            raw = codec.to_raw(tensor)
            output["parameters"] = {"binary_data_size": len(raw)}
            binary += raw
        else:
            output["data"] = tensor.ravel().tolist()
        described.append(output)
    reply = _envelope(inference) | {"outputs": described}
    if all("data" in output for output in described):
        return json_response(reply)
    header = msgspec.json.encode(reply)
    return Response(
        header + binary, headers={_HEADER_LENGTH: str(len(header))}, media_type="application/octet-stream"
    )


def _read_inputs(body: _InferBody, binary: bytes) -> dict[str, codec.Tensor]:
    decoded = {}
    at = 0
    for given in body.inputs:
        name = given.name[:100]
        size = given.parameters.binary_data_size if given.parameters else None
        if name in decoded:
            raise RequestError(name, "is given twice")
        if size is None:
            decoded[name] = codec.from_values(name, given.datatype, given.shape, given.data or [])
        elif 0 <= size <= len(binary) - at:
            decoded[name] = codec.from_raw(name, given.datatype, given.shape, binary[at : at + size])
            at += size
        else:
            raise RequestError(
                name, f"has a binary_data_size of {size}, but {len(binary) - at} bytes are left"
            )
    if at < len(binary):
        raise RequestError("body", f"has {len(binary) - at} bytes of binary data that belong to no input")
    return decoded


def _read_named_inputs(model: Model, body: _GenerateBody) -> dict[str, codec.Tensor]:
    """Gives plain JSON values the types and shapes of the model's inputs."""
    decoded = {}
    for name, value in ((body.parameters or {}) | (body.model_extra or {})).items():
        if value is None:
            continue
        values = value if isinstance(value, list) else [value]
        if name in models.UNSUPPORTED and any(each != models.UNSUPPORTED[name] for each in values):
            raise RequestError(name, "is not supported")
        # Clients written for other servers send their stop strings under this name.
        if name == "stop" and not isinstance(value, bool):
            name = "stop_words"
        if (spec := model.inputs.get(name)) and values:
            count = sum(len(each) if isinstance(each, list) else 1 for each in values)
            # A scalar input has a row for each value. Any other has one row, whose last axis is free.
            shape = [count, 1] if spec.dims == (1,) else [1, *spec.dims[:-1], count // max(spec.dims[0], 1)]
            decoded[name] = codec.from_values(name, spec.datatype, shape, values)
    return decoded


async def _generate(live: LiveRequests, streamed: bool, service: Service, http: Request) -> Response:
    model = _model(http)
    body = await read_body(service, http, _GenerateBody)
    inference = Inference(service, model, body.id, _read_named_inputs(model, body), [])
    if not streamed or inference.is_stop:
        return json_response(_flat_reply(inference, await _run_once(live, http, inference)))
    live.add(inference)
    subscription = await inference.start(may_stream=True)
    return EventStream(service, subscription, _events(inference, subscription))


async def _events(inference: Inference, subscription: Subscription) -> AsyncGenerator[bytes, None]:
    try:
        async with aclosing(inference.responses(subscription)) as responses:
            async for outputs, _ in responses:
                yield sse(_flat_reply(inference, outputs))
    except ApiError as error:
        yield sse({"error": error.message})


def _flat_reply(inference: Inference, outputs: Outputs) -> Json:
    reply = _envelope(inference) | {
        name: tensor.item() if tensor.size == 1 else tensor.ravel().tolist()
        for name, tensor in outputs.items()
    }
    if inference.model.name == "ensemble":
        reply |= {"sequence_id": 0, "sequence_start": False, "sequence_end": False}
    return reply


def _envelope(inference: Inference) -> Json:
    return ({"id": inference.id} if inference.id else {}) | {
        "model_name": inference.model.name,
        "model_version": "1",
    }
