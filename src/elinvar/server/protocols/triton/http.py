"""The /v2 routes."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from functools import partial
from itertools import chain

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from elinvar.server.errors import ApiError
from elinvar.server.health import liveness
from elinvar.server.http import EventStream, collect, json_response, prepare, whole_response
from elinvar.server.picking import MODEL_KEY
from elinvar.server.protocols.triton import codec, models
from elinvar.server.protocols.triton.inference import Inference, LiveRequests
from elinvar.server.protocols.triton.models import Model
from elinvar.server.protocols.triton.outputs import Outputs
from elinvar.server.protocols.triton.read_http import HEADER_LENGTH, read_generate, read_infer
from elinvar.server.protocols.triton.reading import Prepared
from elinvar.server.protocols.triton.repository import Repository
from elinvar.server.routing import ServerHandler, is_trusted, server_routes
from elinvar.server.serializing import Json, LazyList, Pieces, json_pieces, lazy, scalars, sliced, sse
from elinvar.server.server import Server
from elinvar.server.service import Service


def triton_routes(server: Server, live: LiveRequests) -> list[Route]:
    def answering(reply: Callable[[Request], object]) -> ServerHandler:
        async def handler(server: Server, http: Request) -> Response:
            return json_response(reply(http))

        return handler

    def config(http: Request) -> Json:
        return _find(server, http)[1].config(server.limits.max_prompts)

    table: list[tuple[str, str, ServerHandler]] = [
        ("GET", "/v2", answering(lambda http: models.SERVER_METADATA)),
        ("POST", "/v2/repository/index", answering(lambda http: _repository(server, http).index())),
    ]
    health: list[tuple[str, str, ServerHandler]] = [
        ("GET", "/v2/health/live", liveness),
        ("GET", "/v2/health/ready", _ready),
    ]
    # The names that the index then lists may hold slashes, so the longer paths must be tried first.
    name = "{model:path}" if server.has_several else "{model}"
    for model in (f"/v2/models/{name}/versions/{{version}}", f"/v2/models/{name}"):
        health.append(("GET", f"{model}/ready", _model_ready))
        table += [
            ("GET", f"{model}/config", answering(config)),
            ("GET", model, answering(lambda http: _find(server, http)[1].metadata())),
            ("POST", f"{model}/infer", partial(_infer, live)),
            ("POST", f"{model}/generate", partial(_generate, live, False)),
            ("POST", f"{model}/generate_stream", partial(_generate, live, True)),
        ]
    probes = server_routes(server, health, _render_error, public=True)
    return probes + server_routes(server, table, _render_error)


def _render_error(error: ApiError) -> Response:
    return json_response({"error": error.message}, error.status)


def _repository(server: Server, http: Request) -> Repository:
    return Repository(server, http.query_params.get(MODEL_KEY), is_trusted(server, http))


def _find(server: Server, http: Request) -> tuple[Service, Model]:
    name = http.path_params["model"]
    service = _repository(server, http).find(name, http.path_params.get("version", ""))
    return service, models.model_named(name)


async def _ready(server: Server, http: Request) -> Response:
    return _readiness(server.healthy)


async def _model_ready(server: Server, http: Request) -> Response:
    service, _ = _find(server, http)
    return _readiness(service.healthy)


def _readiness(is_ready: bool) -> Response:
    if not is_ready:
        raise ApiError(503, "the server is not ready")
    return Response()


async def _infer(live: LiveRequests, server: Server, http: Request) -> Response:
    service, model = _find(server, http)
    with live.preparing() as stopped_ids:
        prepared, binary = await prepare(
            service, http, read_infer, model.name, http.headers.get(HEADER_LENGTH)
        )
    if prepared.is_stop:
        live.cancel(prepared.id)
        return json_response(_envelope(prepared) | {"outputs": []})
    inference = live.start(service, prepared, stopped_ids, may_stream=False)
    generation = inference.generation
    await collect(http, generation)
    reply, raw = await generation.aside(_infer_reply, prepared, await inference.gathered(), binary)
    if not binary:
        return await whole_response(service, generation, json_pieces(reply))
    header = await generation.aside(b"".join, json_pieces(reply))
    pieces = chain.from_iterable(map(sliced, [header, *raw]))
    headers = {HEADER_LENGTH: str(len(header))}
    return await whole_response(service, generation, pieces, headers, "application/octet-stream")


def _infer_reply(prepared: Prepared, outputs: Outputs, binary: set[str]) -> tuple[Json, list[bytes]]:
    """The reply's JSON, and the binary data that follows it."""
    described = []
    raw = []
    for name, tensor in outputs.items():
        output: Json = {"name": name, "datatype": codec.datatype_of(tensor), "shape": tensor.shape}
        if name in binary:
            raw.append(codec.to_raw(tensor))
            output["parameters"] = {"binary_data_size": len(raw[-1])}
        else:
            output["data"] = _elements(tensor)
        described.append(output)
    return _envelope(prepared) | {"outputs": described}, raw


async def _generate(live: LiveRequests, streamed: bool, server: Server, http: Request) -> Response:
    service, model = _find(server, http)
    with live.preparing() as stopped_ids:
        prepared = await prepare(service, http, read_generate, model.name)
    if prepared.is_stop:
        live.cancel(prepared.id)
        return json_response(_flat_reply(prepared, {}))
    inference = live.start(service, prepared, stopped_ids, may_stream=streamed)
    if streamed:
        return EventStream(service, inference.generation, _events(inference))
    await collect(http, inference.generation)
    reply = _flat_reply(prepared, await inference.gathered())
    return await whole_response(service, inference.generation, json_pieces(reply))


async def _events(inference: Inference) -> AsyncGenerator[Pieces, None]:
    try:
        async with aclosing(inference.responses()) as responses:
            async for outputs, _ in responses:
                yield sse(_flat_reply(inference.prepared, outputs))
    except ApiError as error:
        yield sse({"error": error.message})


def _flat_reply(prepared: Prepared, outputs: Outputs) -> Json:
    reply = _envelope(prepared) | {
        name: tensor.item() if tensor.size == 1 else _elements(tensor) for name, tensor in outputs.items()
    }
    if prepared.model_name == "ensemble":
        reply |= {"sequence_id": 0, "sequence_start": False, "sequence_end": False}
    return reply


def _elements(tensor: codec.Tensor) -> LazyList | list[object]:
    """A tensor as a flat JSON array."""
    if tensor.dtype == object:
        return lazy(tensor.flat, tensor.size)
    return scalars(map(tensor.item, range(tensor.size)), tensor.size)


def _envelope(prepared: Prepared) -> Json:
    return ({"id": prepared.id} if prepared.id else {}) | {
        "model_name": prepared.model_name,
        "model_version": "1",
    }
