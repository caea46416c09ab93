"""The table of routes."""

from functools import partial

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from elinvar.server.http import json_response
from elinvar.server.protocols.ollama import models
from elinvar.server.protocols.ollama.answering import chat, generate
from elinvar.server.protocols.ollama.embedding import embed, embed_one
from elinvar.server.protocols.ollama.replies import render_error
from elinvar.server.routing import ServerHandler, routes, server_routes
from elinvar.server.server import Server
from elinvar.version import VERSION

OLLAMA_VERSION = "0.33.0"
"""The release whose API this follows. Clients turn features on by it."""


def ollama_routes(server: Server) -> list[Route]:
    embedding = [("POST", "/api/embed", embed), ("POST", "/api/embeddings", embed_one)]
    general: list[tuple[str, str, ServerHandler]] = [
        ("GET", "/api/version", _version),
        ("GET", "/api/tags", models.tags),
        ("GET", "/api/ps", models.running),
        ("POST", "/api/show", models.show),
        ("POST", "/api/pull", models.pull),
        ("POST", "/api/push", partial(models.refuse, "push")),
        ("POST", "/api/create", partial(models.refuse, "create")),
        ("POST", "/api/copy", partial(models.refuse, "copy")),
        ("DELETE", "/api/delete", partial(models.refuse, "delete")),
        ("POST", "/api/blobs/{digest}", partial(models.refuse, "blobs")),
        ("HEAD", "/api/blobs/{digest}", partial(models.refuse, "blobs")),
    ]
    return [
        *routes(server, [("POST", "/api/chat", chat)], render_error),
        # `ollama stop` unloads any kind of model through this one. With a prompt, its reader refuses others.
        *routes(server, [("POST", "/api/generate", generate)], render_error, ("generate", "embed", "rerank")),
        *routes(server, embedding, render_error, task="embed"),
        *server_routes(server, general, render_error),
    ]


async def _version(server: Server, http: Request) -> Response:
    return json_response({"version": OLLAMA_VERSION, "elinvar_version": VERSION})
