"""The paths that several protocols share. The body, or the model's task, tells which is meant."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from elinvar.server.http import outline
from elinvar.server.protocols.openai import routes as openai
from elinvar.server.protocols.openai.chat import chat
from elinvar.server.protocols.openai.completions import complete
from elinvar.server.protocols.openai.replies import render_error
from elinvar.server.protocols.tgi import routes as tgi
from elinvar.server.routing import routes
from elinvar.server.server import Server
from elinvar.server.service import Service


def shared_routes(server: Server) -> list[Route]:
    return [
        *routes(server, [("POST", "/tokenize", _tokenize)], render_error, task=None),
        *routes(server, [("POST", "/invocations", _invoke)], render_error),
    ]


async def _tokenize(service: Service, http: Request) -> Response:
    """vLLM's route or TGI's."""
    if (await outline(service, http)).kind != "tgi":
        return await openai.tokenize(service, http)
    return await tgi.with_tgi_errors(tgi.tokenize, service, http)


async def _invoke(service: Service, http: Request) -> Response:
    """SageMaker's one route, for any of the three kinds of body."""
    kind = (await outline(service, http)).kind
    if kind == "tgi":
        return await tgi.with_tgi_errors(tgi.generate_either, service, http)
    if kind == "chat":
        return await chat(service, http)
    return await complete(service, http)
