"""Picks a request's model: by its body, or else by a query parameter or gRPC metadata."""

from starlette.requests import Request

from elinvar.server.calls import current_model
from elinvar.server.errors import ApiError
from elinvar.server.http import outline
from elinvar.server.model_names import Wanted, untagged
from elinvar.server.server import Server
from elinvar.server.service import Service

MODEL_KEY = "model"
"""The query parameter, and the key in gRPC's metadata."""


async def pick(server: Server, http: Request, task: Wanted) -> Service:
    """The service for a request with a JSON body, or without a body.

    With one model and no adapter the body is not read here, and the route's reader checks the name.
    """
    name = None
    query_name = http.query_params.get(MODEL_KEY)
    if server.has_choices and http.method == "POST":
        name = (await outline(server.first, http)).model
        if not (server.has_several or server.find_adapter(name) or server.find_adapter(query_name)):
            name = None
    return pick_by_name(server, name, query_name, task)


def pick_by_name(server: Server, name: str | None, outer_name: str | None, task: Wanted) -> Service:
    """The service for a message's own name, and for that in its URL or metadata. Either may be missing."""
    if server.find_adapter(name) or server.find_adapter(outer_name):
        return _pick_adapter(server, [each for each in (name, outer_name) if each], task)
    if not server.has_several:
        return server.find(name, task)
    default = server.names.find(outer_name, task) if outer_name else None
    found = server.names.find(name, task, default)
    if default and found != default:
        raise ApiError(400, f"the request names both {default!r} and {found!r}; give one model", "model")
    current_model.set(found)
    return server.services[found]


def _pick_adapter(server: Server, names: list[str], task: Wanted) -> Service:
    if len(set(map(untagged, names))) > 1:
        raise ApiError(400, "the request names both an adapter and another model; give one", "model")
    service = server.find(names[0], task)
    current_model.set(service.model.name)
    return service
