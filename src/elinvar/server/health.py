"""The probes. They are public, so they name models only to callers who could list them."""

from starlette.requests import Request
from starlette.responses import Response

from elinvar.server.errors import ApiError
from elinvar.server.http import json_response
from elinvar.server.picking import MODEL_KEY
from elinvar.server.routing import check_caller, is_trusted
from elinvar.server.server import Server
from elinvar.server.service import Service


async def health(server: Server, http: Request) -> Response:
    if is_ready(server, http):
        return _states(server, http)
    raise ApiError(503, "the server is shutting down" if server.admission.draining else "no worker is ready")


async def liveness(server: Server, http: Request) -> Response:
    services = _asked_about(server, http)
    if not all(service.engine.failed for service in services):
        return _states(server, http)
    if server.has_several and not is_trusted(server, http):
        raise ApiError(503, "the workers were lost, and no new one can start")
    raise ApiError(503, services[0].engine.failure)


def is_ready(server: Server, http: Request) -> bool:
    return any(service.healthy for service in _asked_about(server, http))


def _asked_about(server: Server, http: Request) -> list[Service]:
    """The model that the query names, or else all."""
    name = http.query_params.get(MODEL_KEY)
    if not (name and server.has_several):
        return list(server.services.values())
    check_caller(server, http)
    return [server.find(name)]


def _states(server: Server, http: Request) -> Response:
    if not (server.has_several and is_trusted(server, http)):
        return Response()
    return json_response({"models": {each.name: each.engine.state for each in _asked_about(server, http)}})
