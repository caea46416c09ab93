"""The paths that several protocols share. The body and the model's task tell which is meant."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from elinvar.server.http import outline
from elinvar.server.model_names import Wanted
from elinvar.server.picking import pick
from elinvar.server.preparation.outline import Kind
from elinvar.server.protocols.openai import routes as openai
from elinvar.server.protocols.openai.chat import chat
from elinvar.server.protocols.openai.completions import complete
from elinvar.server.protocols.openai.replies import render_error
from elinvar.server.protocols.pooling import routes as pooling
from elinvar.server.protocols.tgi import routes as tgi
from elinvar.server.protocols.tgi.generate import render_error as render_tgi_error
from elinvar.server.routing import Handler, render_errors_with, routes, server_routes
from elinvar.server.server import Server
from elinvar.server.service import Service

# Both TGI and TEI take a lone text. TGI's clients always add `parameters`, so it goes to an embedder first.
_TASKS: dict[Kind, Wanted] = {
    "tgi": "generate",
    "text": ("embed", "generate"),
    "texts": "embed",
    "chat": "generate",
    "embedding": "embed",
    "rerank": "rerank",
    "completion": "generate",
}
_WITH_INPUTS: tuple[Kind, ...] = ("tgi", "text", "texts")
_OTHER_INVOCATIONS: dict[Kind, Handler] = {
    "chat": chat,
    "embedding": pooling.embeddings,
    "rerank": pooling.rerank,
    "completion": complete,
}


def shared_routes(server: Server) -> list[Route]:
    by_body = [("POST", "/tokenize", _tokenize), ("POST", "/invocations", _invoke)]
    return [
        *server_routes(server, by_body, render_error),
        *server_routes(server, [("POST", "/", _root)], render_tgi_error),
        *routes(server, [("GET", "/info", _info)], render_tgi_error, task=None),
    ]


async def _root(server: Server, http: Request) -> Response:
    """TGI's route or TEI's. With one model, its task alone decides."""
    task = _TASKS[(await outline(server.first, http)).kind] if server.has_several else None
    if task in ("embed", "rerank"):
        render_errors_with(http, pooling.render_tei_error)
    service = await pick(server, http, task)
    _use_errors_of(service, http)
    return await (tgi.generate_either if service.task == "generate" else pooling.tei_root)(service, http)


async def _info(service: Service, http: Request) -> Response:
    return await (tgi.info if service.task == "generate" else pooling.tei_info)(service, http)


async def _tokenize(server: Server, http: Request) -> Response:
    """vLLM's route, or for a body with `inputs` TGI's or TEI's."""
    kind = (await outline(server.first, http)).kind
    if kind not in _WITH_INPUTS:
        return await openai.tokenize(await pick(server, http, None), http)
    render_errors_with(http, render_tgi_error)
    service = await pick(server, http, None if kind == "tgi" else ("embed", "rerank", "generate"))
    _use_errors_of(service, http)
    return await (tgi.tokenize if service.task == "generate" else pooling.tei_tokenize)(service, http)


async def _invoke(server: Server, http: Request) -> Response:
    """SageMaker's one route, for any kind of body."""
    kind = (await outline(server.first, http)).kind
    if kind in _OTHER_INVOCATIONS:
        return await _OTHER_INVOCATIONS[kind](await pick(server, http, _TASKS[kind]), http)
    render_errors_with(http, render_tgi_error)
    return await _root(server, http)


def _use_errors_of(service: Service, http: Request) -> None:
    if service.task != "generate":
        render_errors_with(http, pooling.render_tei_error)
