"""The table of routes."""

from starlette.routing import Route

from elinvar.server.server import Server


def pooling_routes(server: Server) -> list[Route]:
    return []
