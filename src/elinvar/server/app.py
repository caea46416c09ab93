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

from elinvar.server.browsers import origins_regex
from elinvar.server.health import health, liveness
from elinvar.server.paths import no_such_route, with_mended_paths
from elinvar.server.playground.routes import playground_routes
from elinvar.server.protocols.anthropic.routes import anthropic_routes
from elinvar.server.protocols.ollama.replies import render_error as render_ollama_error
from elinvar.server.protocols.ollama.routes import ollama_routes
from elinvar.server.protocols.openai.replies import render_error
from elinvar.server.protocols.openai.routes import openai_routes
from elinvar.server.protocols.pooling.routes import pooling_routes
from elinvar.server.protocols.shared_paths import shared_routes
from elinvar.server.protocols.tgi.routes import tgi_routes
from elinvar.server.protocols.training.routes import training_routes
from elinvar.server.protocols.triton.http import triton_routes
from elinvar.server.protocols.triton.inference import LiveRequests
from elinvar.server.refusals import record_refusal
from elinvar.server.routing import server_routes
from elinvar.server.server import Server


def create_app(server: Server, triton_requests: LiveRequests) -> ASGIApp:
    probes = [("GET", "/health", health), ("GET", "/livez", liveness)]
    table = [
        *openai_routes(server),
        *server_routes(server, probes, render_error, public=True),
        *server_routes(server, [("GET", "/metrics", _metrics)], render_error),
        *shared_routes(server),
        *playground_routes(server),
        *anthropic_routes(server),
        *pooling_routes(server),
        *ollama_routes(server),
        *tgi_routes(server),
        *training_routes(server),
        *triton_routes(server, triton_requests),
    ]
    routed = Starlette(routes=table, exception_handlers={HTTPException: partial(_refuse, server, table)})
    routed.router.redirect_slashes = False
    app = with_mended_paths(routed, table)
    if origins := server.options.allowed_origins:
        return CORSMiddleware(
            app,
            allow_origins=origins,
            allow_origin_regex=origins_regex(server.options),
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["X-Request-Id"],
        )
    return app


async def _metrics(server: Server, http: Request) -> Response:
    text = prometheus_client.generate_latest(server.metrics.registry)
    return Response(text, media_type="text/plain; version=0.0.4")


async def _refuse(server: Server, table: list[Route], http: Request, error: Exception) -> Response:
    """Answers a request that no route takes."""
    assert isinstance(error, HTTPException)
    failure = no_such_route(http, error.status_code, table)
    record_refusal(server.metrics, failure)
    # A deeper path is another protocol's, behind a proxy's prefix.
    is_ollamas = http.scope["path"].rpartition("/")[0] == "/api"
    response = (render_ollama_error if is_ollamas else render_error)(failure)
    response.headers.update(error.headers or {})
    return response
