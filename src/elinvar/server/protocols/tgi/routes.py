"""The table of routes, and the small ones: health, information and tokenizing."""

from functools import partial

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from elinvar.server.errors import ApiError
from elinvar.server.health import is_ready
from elinvar.server.http import encoded_response, json_response, prepare
from elinvar.server.protocols.tgi import reading
from elinvar.server.protocols.tgi.generate import generate, render_error
from elinvar.server.routing import Handler, routes, server_routes
from elinvar.server.server import Server
from elinvar.server.service import Service
from elinvar.version import VERSION


def tgi_routes(server: Server) -> list[Route]:
    table: list[tuple[str, str, Handler]] = [
        ("POST", "/generate", partial(generate, stream=False)),
        ("POST", "/generate_stream", partial(generate, stream=True)),
        ("POST", "/chat_tokenize", _chat_tokenize),
    ]
    health = [("GET", "/", _root), ("GET", "/ping", _health)]
    return routes(server, table, render_error) + server_routes(server, health, render_error, public=True)


async def generate_either(service: Service, http: Request) -> Response:
    """The root route, which streams if the body says so."""
    return await generate(service, http, stream=None)


async def tokenize(service: Service, http: Request) -> Response:
    return await encoded_response(service, await prepare(service, http, reading.tokenize))


async def _chat_tokenize(service: Service, http: Request) -> Response:
    return await encoded_response(service, await prepare(service, http, reading.chat_tokenize))


async def _health(server: Server, http: Request) -> Response:
    if not is_ready(server, http):
        raise ApiError(503, "unhealthy")
    return Response()


async def _root(server: Server, http: Request) -> Response:
    response = await _health(server, http)
    return PlainTextResponse("Ollama is running") if server.options.like_ollama else response


async def info(service: Service, http: Request) -> Response:
    engine_info = service.model.info
    limits = service.limits
    return json_response(
        {
            "model_id": service.model.name,
            "model_sha": service.fingerprint,
            "model_pipeline_tag": "text-generation",
            "max_concurrent_requests": service.model.capacity,
            "max_best_of": limits.max_n,
            "max_stop_sequences": limits.max_stop_strings,
            "max_input_tokens": service.model.max_input_tokens,
            "max_input_length": service.model.max_input_tokens,
            "max_total_tokens": engine_info.max_model_len,
            "max_client_batch_size": limits.max_prompts,
            "validation_workers": 1,
            "router": "elinvar",
            "version": VERSION,
            "sha": None,
            "docker_label": None,
        }
    )
