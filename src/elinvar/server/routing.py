"""HTTP routes: who may call them, which model answers, and how their errors become replies."""

from collections.abc import Awaitable, Callable, Iterable
from typing import TypeAlias

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from elinvar.server.browsers import check_host, check_origin
from elinvar.server.compression import ACCEPTED_CODINGS
from elinvar.server.errors import CANCELLED, ApiError, as_api_error
from elinvar.server.model_names import Wanted
from elinvar.server.picking import pick
from elinvar.server.refusals import record_refusal
from elinvar.server.server import Server
from elinvar.server.service import Service

Handler: TypeAlias = Callable[[Service, Request], Awaitable[Response]]
ServerHandler: TypeAlias = Callable[[Server, Request], Awaitable[Response]]
RenderError: TypeAlias = Callable[[ApiError], Response]

_RENDER_ERROR = "elinvar.render_error"
_MAX_LISTED_CHARS = 1000
_ERROR_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    415: {"Accept-Encoding": ACCEPTED_CODINGS},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}


def routes(
    server: Server,
    table: Iterable[tuple[str, str, Handler]],
    render_error: RenderError,
    task: Wanted = "generate",
) -> list[Route]:
    """Routes whose handlers get the service of the request's model, which must serve `task`."""

    def with_service(handler: Handler) -> ServerHandler:
        async def handle(server: Server, http: Request) -> Response:
            return await handler(await pick(server, http, task), http)

        return handle

    rows = [(method, path, with_service(handler)) for method, path, handler in table]
    return server_routes(server, rows, render_error)


def server_routes(
    server: Server,
    table: Iterable[tuple[str, str, ServerHandler]],
    render_error: RenderError,
    public: bool = False,
) -> list[Route]:
    """Routes for rows of a method, a path and a handler. All but `public` ones need the API key."""

    def route(method: str, path: str, handler: ServerHandler) -> Route:
        async def endpoint(http: Request) -> Response:
            try:
                if not public:
                    check_caller(server, http)
                return await handler(server, http)
            except ClientDisconnect:
                failure = ApiError(CANCELLED, "the client has gone")
            except Exception as error:
                failure = as_api_error(error)
            if not public and (failure.status, failure.field) == (404, "model") and server.has_adapters:
                adapters = ", ".join(repr(each.adapter) for each in server.listed if each.adapter)
                failure.message += f"; the adapters are {adapters[:_MAX_LISTED_CHARS]}"
            record_refusal(server.metrics, failure)
            response: Response = http.scope.get(_RENDER_ERROR, render_error)(failure)
            response.headers.update(_ERROR_HEADERS.get(failure.status, {}))
            return response

        return Route(path, endpoint, methods=[method])

    return [route(*row) for row in table]


def render_errors_with(http: Request, render_error: RenderError) -> None:
    """Overrules the route's form of errors, once a shared path has found its request's protocol."""
    http.scope[_RENDER_ERROR] = render_error


def check_caller(server: Server, http: Request) -> None:
    """Refuses a caller without the API key, and other sites' pages."""
    server.authorize(http.headers.items())
    if server.options.api_key is None:
        check_host(server.options, http.headers)
    check_origin(server.options, http.headers)


def is_trusted(server: Server, http: Request) -> bool:
    """Whether a public route's caller may call the others too, and so may learn the models' names."""
    try:
        check_caller(server, http)
    except ApiError:
        return False
    return True
