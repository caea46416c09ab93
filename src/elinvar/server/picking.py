"""Picks a request's model: by its body, or else by a query parameter or gRPC metadata."""

from starlette.requests import Request

from elinvar.server.calls import current_model
from elinvar.server.errors import ApiError
from elinvar.server.http import outline
from elinvar.server.model_names import Wanted
from elinvar.server.server import Server
from elinvar.server.service import Service

MODEL_KEY = "model"
"""The query parameter, and the key in gRPC's metadata."""


async def pick(server: Server, http: Request, task: Wanted) -> Service:
    """The service for a request with a JSON body, or without a body.

    With one model the body is not read here, and the route's reader checks the name.
    """
    name = None
    if server.has_several and http.method == "POST":
        name = (await outline(server.first, http)).model
    return pick_by_name(server, name, http.query_params.get(MODEL_KEY), task)


def pick_by_name(server: Server, name: str | None, outer_name: str | None, task: Wanted) -> Service:
    """The service for a message's own name, and for that in its URL or metadata. Either may be missing."""
    if not server.has_several:
        return server.find(name, task)
    default = server.names.find(outer_name, task) if outer_name else None
    found = server.names.find(name, task, default)
    if default and found != default:
        raise ApiError(400, f"the request names both {default!r} and {found!r}; give one model", "model")
    current_model.set(found)
    return server.services[found]
