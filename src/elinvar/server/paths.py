"""Paths as base URLs make them. Harmless slips are mended, and others get an error that names the route."""

import difflib
import re
from collections.abc import Sequence

from starlette.requests import Request
from starlette.routing import Match, Route
from starlette.types import ASGIApp, Receive, Scope, Send

from elinvar.server.errors import ApiError

_MAX_SHOWN_CHARS = 200
_REPEATED_VERSION = re.compile(r"^(/v1)+(?=/)")
_LEAST_LIKENESS = 0.8


def with_mended_paths(app: ASGIApp, routes: Sequence[Route]) -> ASGIApp:
    """Serves a path with spare slashes or a repeated /v1 in place. A redirect would lose a proxy's prefix."""

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        path = _mended(scope["path"])
        if path != scope["path"] and not _is_in_parameter(scope, routes):
            scope["path"] = path
        await app(scope, receive, send)

    return serve


def _mended(path: str) -> str:
    return _REPEATED_VERSION.sub("/v1", "/" + "/".join(filter(None, path.split("/"))))


def _is_in_parameter(scope: Scope, routes: Sequence[Route]) -> bool:
    """Whether a route takes the path as it is, such as that of a model whose name is a folder."""
    for route in routes:
        match, found = route.matches(scope)
        if match is Match.FULL:
            return all(value.strip("/") for value in found["path_params"].values())
    return False


def no_such_route(http: Request, status: int, routes: Sequence[Route]) -> ApiError:
    """The error for a request that the router has answered with 404 or 405."""
    path = http.scope["path"][:_MAX_SHOWN_CHARS]
    if "sec-websocket-key" in http.headers:
        # On this status alone, Codex turns to HTTP without retrying.
        return ApiError(426, "WebSocket is not supported; send the request over HTTP")
    if status == 405:
        return ApiError(405, f"Method Not Allowed: {http.method} {path}; it takes {_methods(path, routes)}")
    message = f"Not Found: {http.method} {path}"
    if meant := _likely_path(path, routes):
        message += (
            f"; did you mean {_methods(meant, routes)} {meant}? Check the client's base URL, and that a "
            "proxy removes its prefix"
        )
    return ApiError(404, message)


def _methods(path: str, routes: Sequence[Route]) -> str:
    taken = {method for route in routes if route.path_regex.match(path) for method in route.methods or ()}
    return " or ".join(sorted(taken - {"HEAD"}))


def _likely_path(path: str, routes: Sequence[Route]) -> str | None:
    """The route that is the path's longest ending, with or without /v1, or else one that is spelled alike."""
    parts = re.findall("v1|[^/]+", path.lower())
    for start in range(len(parts)):
        ending = "/" + "/".join(parts[start:])
        for candidate in (ending, f"/v1{ending}"):
            if _methods(candidate, routes):
                return candidate
    if parts[-1:] == ["v1"]:
        return "/v1/chat/completions"
    fixed = [route.path for route in routes if not route.param_convertors]
    return next(iter(difflib.get_close_matches(path.lower(), fixed, 1, _LEAST_LIKENESS)), None)
