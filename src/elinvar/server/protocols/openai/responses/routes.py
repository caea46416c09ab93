"""/v1/responses, and the routes of stored responses under it."""

import uuid

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from elinvar.errors import RequestError
from elinvar.server.content_blocks import send_blocks
from elinvar.server.errors import ApiError
from elinvar.server.http import encoded_response, json_response, outline, prepare
from elinvar.server.picking import MODEL_KEY, pick_by_name
from elinvar.server.protocols.openai.replies import error_json
from elinvar.server.protocols.openai.responses.body import INCLUDE_LOGPROBS, count_input_tokens, read_response
from elinvar.server.protocols.openai.responses.errors import not_found, own_code
from elinvar.server.protocols.openai.responses.stored_items import list_input_items
from elinvar.server.protocols.openai.responses.writer import ResponseWriter
from elinvar.server.routing import ServerHandler, server_routes
from elinvar.server.serializing import json_pieces
from elinvar.server.server import Server
from elinvar.server.service import Service, joined
from elinvar.server.store import StoredResponse

_DEFAULT_PAGE = 20
_PAGE_SIZES = {str(size) for size in range(1, 101)}


def responses_routes(server: Server) -> list[Route]:
    table: list[tuple[str, str, ServerHandler]] = [
        ("POST", "/v1/responses", _create),
        ("POST", "/v1/responses/input_tokens", _count_tokens),
        ("GET", "/v1/responses/{id}", _retrieve),
        ("DELETE", "/v1/responses/{id}", _delete),
        ("GET", "/v1/responses/{id}/input_items", _list_input),
    ]
    return server_routes(server, table, _render_error)


def _render_error(error: ApiError) -> Response:
    return json_response({"error": error_json(error)["error"] | own_code(error)}, error.status)


async def _pick(server: Server, http: Request) -> Service:
    """A request that names no model goes on with that of its previous response."""
    name = None
    query_name = http.query_params.get(MODEL_KEY)
    if server.has_choices:
        body = await outline(server.first, http)
        previous = server.store.get(body.previous_response_id or "")
        name = body.model or (previous.fields["model"] if previous and not query_name else None)
    return pick_by_name(server, name, query_name, "generate")


async def _create(server: Server, http: Request) -> Response:
    service = await _pick(server, http)
    response_id = f"resp_{uuid.uuid4().hex}"
    prepared = await prepare(service, http, read_response, response_id)
    writer = ResponseWriter(service, response_id, prepared)
    return await send_blocks(service, http, prepared.chat, writer, "openai", prepared.stream)


async def _count_tokens(server: Server, http: Request) -> Response:
    count = await prepare(await _pick(server, http), http, count_input_tokens)
    return json_response({"object": "response.input_tokens", "input_tokens": count})


async def _retrieve(server: Server, http: Request) -> Response:
    stored = _find(server, http)
    query = http.query_params
    if query.get("stream", "false").lower() != "false":
        raise RequestError("stream", "is not supported for a stored response")
    if INCLUDE_LOGPROBS in (*query.getlist("include"), *query.getlist("include[]")):
        raise RequestError("include", "asks for log-probabilities, which are not stored")
    content = await joined(json_pieces(stored.fields | {"output": stored.output}))
    return await encoded_response(server.first, content)


async def _delete(server: Server, http: Request) -> Response:
    response_id = _find(server, http).fields["id"]
    server.store.remove(response_id)
    return json_response({"id": response_id, "object": "response.deleted", "deleted": True})


async def _list_input(server: Server, http: Request) -> Response:
    fields = _find(server, http).fields
    service = server.services.get(fields["model"]) or server.find_adapter(fields["model"]) or server.first
    query = http.query_params
    limit = query.get("limit", str(_DEFAULT_PAGE))
    if limit not in _PAGE_SIZES:
        raise RequestError("limit", f"must be from 1 to {len(_PAGE_SIZES)}")
    order = query.get("order", "desc")
    if order not in ("asc", "desc"):
        raise RequestError("order", 'must be "asc" or "desc"')
    page = await prepare(service, http, list_input_items, fields["id"], query.get("after"), int(limit), order)
    return await encoded_response(service, page)


def _find(server: Server, http: Request) -> StoredResponse:
    response_id = http.path_params["id"]
    if stored := server.store.get(response_id):
        return stored
    raise not_found("Response", response_id)
