"""All HTTP routes, as one ASGI application."""

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from elinvar.api.errors import ApiError
from elinvar.api.http import route
from elinvar.api.openai.replies import render_error
from elinvar.api.openai.routes import openai_routes
from elinvar.api.service import Service


def create_app(service: Service) -> Starlette:
    routes = [route(service, "GET", "/health", _health, render_error), *openai_routes(service)]
    return Starlette(routes=routes, exception_handlers={HTTPException: _no_such_route})


async def _health(service: Service, http: Request) -> Response:
    if not service.engine.healthy:
        raise ApiError(503, "the engine is not running")
    return Response()


async def _no_such_route(http: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    response = render_error(
        ApiError(error.status_code, f"{error.detail}: {http.method} {http.url.path[:200]}")
    )
    response.headers.update(error.headers or {})
    return response
