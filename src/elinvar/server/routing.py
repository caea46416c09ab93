"""HTTP routes: who may call them, and how their errors become replies."""

from collections.abc import Awaitable, Callable, Iterable
from typing import TypeAlias

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from elinvar.request.pooling import Task
from elinvar.server.browsers import check_host, check_origin
from elinvar.server.compression import ACCEPTED_CODINGS
from elinvar.server.errors import CANCELLED, ApiError, as_api_error
from elinvar.server.refusals import record_refusal
from elinvar.server.service import Service

Handler: TypeAlias = Callable[[Service, Request], Awaitable[Response]]
RenderError: TypeAlias = Callable[[ApiError], Response]

_ERROR_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    415: {"Accept-Encoding": ACCEPTED_CODINGS},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}


def routes(
    service: Service,
    table: Iterable[tuple[str, str, Handler]],
    render_error: RenderError,
    public: bool = False,
    task: Task | None = "generate",
) -> list[Route]:
    """Routes for rows of a method, a path and a handler. All but `public` ones need the API key.

    `task` is what the handlers need of their model, if anything.
    """

    def route(method: str, path: str, handler: Handler) -> Route:
        async def endpoint(http: Request) -> Response:
            try:
                if not public:
                    service.authorize(http.headers.items())
                    if service.options.api_key is None:
                        check_host(service.options, http.headers)
                    check_origin(service.options, http.headers)
                return await handler(service, http)
            except ClientDisconnect:
                failure = ApiError(CANCELLED, "the client has gone")
            except Exception as error:
                failure = as_api_error(error)
            record_refusal(service, failure)
            response = render_error(failure)
            response.headers.update(_ERROR_HEADERS.get(failure.status, {}))
            return response

        return Route(path, endpoint, methods=[method])

    return [route(*row) for row in table]
