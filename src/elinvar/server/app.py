"""All HTTP routes, as one ASGI application."""

from functools import partial

import prometheus_client
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from elinvar.server.errors import ApiError
from elinvar.server.http import peek
from elinvar.server.paths import no_such_route, with_mended_paths
from elinvar.server.playground.routes import playground_routes
from elinvar.server.preparation.shared_paths import read_kind
from elinvar.server.protocols.anthropic.routes import anthropic_routes
from elinvar.server.protocols.ollama.routes import ollama_routes
from elinvar.server.protocols.openai import routes as openai
from elinvar.server.protocols.openai.chat import chat
from elinvar.server.protocols.openai.completions import complete
from elinvar.server.protocols.openai.replies import render_error
from elinvar.server.protocols.pooling.routes import pooling_routes
from elinvar.server.protocols.tgi import routes as tgi
from elinvar.server.protocols.triton.http import triton_routes
from elinvar.server.protocols.triton.inference import LiveRequests
from elinvar.server.refusals import record_refusal
from elinvar.server.routing import routes
from elinvar.server.service import Service


def create_app(service: Service, triton_requests: LiveRequests) -> ASGIApp:
    shared = [
        ("POST", "/tokenize", _tokenize),
        ("POST", "/invocations", _invoke),
        ("GET", "/metrics", _metrics),
    ]
    table = [
        *openai.openai_routes(service),
        *routes(service, [("GET", "/health", _health), ("GET", "/livez", _live)], render_error, public=True),
        *routes(service, shared, render_error),
        *playground_routes(service),
        *anthropic_routes(service),
        *pooling_routes(service),
        *ollama_routes(service),
        *tgi.tgi_routes(service),
        *triton_routes(service, triton_requests),
    ]
    routed = Starlette(routes=table, exception_handlers={HTTPException: partial(_refuse, service, table)})
    routed.router.redirect_slashes = False
    app = with_mended_paths(routed, table)
    if origins := service.options.allowed_origins:
        return CORSMiddleware(
            app,
            allow_origins=origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["X-Request-Id"],
        )
    return app


async def _health(service: Service, http: Request) -> Response:
    if not service.healthy:
        raise ApiError(503, "the server is shutting down" if service.draining else "no worker is ready")
    return Response()


async def _live(service: Service, http: Request) -> Response:
    if service.engine.failed:
        raise ApiError(503, service.engine.failure)
    return Response()


async def _metrics(service: Service, http: Request) -> Response:
    text = prometheus_client.generate_latest(service.monitor.registry)
    return Response(text, media_type="text/plain; version=0.0.4")


async def _tokenize(service: Service, http: Request) -> Response:
    """vLLM's route or TGI's, by the body."""
    if await peek(service, http, read_kind) != "tgi":
        return await openai.tokenize(service, http)
    return await tgi.with_tgi_errors(tgi.tokenize, service, http)


async def _invoke(service: Service, http: Request) -> Response:
    """SageMaker's one route, for any of the three kinds of body."""
    kind = await peek(service, http, read_kind)
    if kind == "tgi":
        return await tgi.with_tgi_errors(tgi.generate_either, service, http)
    if kind == "chat":
        return await chat(service, http)
    return await complete(service, http)


async def _refuse(service: Service, table: list[Route], http: Request, error: Exception) -> Response:
    """Answers a request that no route takes."""
    assert isinstance(error, HTTPException)
    failure = no_such_route(http, error.status_code, table)
    record_refusal(service, failure)
    response = render_error(failure)
    response.headers.update(error.headers or {})
    return response
