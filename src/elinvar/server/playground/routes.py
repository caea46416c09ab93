"""Serves the playground's files. They hold no secret, so they need no API key."""

from importlib.resources import files
from urllib.parse import unquote_to_bytes

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from elinvar.server.errors import ApiError
from elinvar.server.protocols.openai.replies import render_error
from elinvar.server.routing import server_routes
from elinvar.server.server import Server

_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_HEADERS = {
    # Trusted types make the browser itself refuse to turn any string into markup.
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def playground_routes(server: Server) -> list[Route]:
    contents = {file.name: file.read_bytes() for file in (files(__package__) / "static").iterdir()}

    async def send(server: Server, http: Request) -> Response:
        name = http.path_params.get("name", "index.html")
        if name not in contents:
            raise ApiError(404, "the playground has no such file")
        content = contents[name]
        if name == "index.html" and not unquote_to_bytes(http.scope["raw_path"]).endswith(b"/ui"):
            # Links are relative, for a proxy's prefix, and at /ui/ the page is already in their folder.
            content = content.replace(b'="ui/', b'="')
        return Response(content, headers=_HEADERS, media_type=_MEDIA_TYPES.get(name.split(".")[-1]))

    return server_routes(
        server, [("GET", "/ui", send), ("GET", "/ui/{name}", send)], render_error, public=True
    )
