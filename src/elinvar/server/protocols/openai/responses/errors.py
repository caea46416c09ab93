"""Errors in the words and codes that the clients of Responses act on."""

from typing import Literal

from elinvar.server.errors import ApiError
from elinvar.server.serializing import Json

_PREVIOUS = "previous_response_id"


def not_found(what: Literal["Response", "Previous response", "Item"], wanted: str) -> ApiError:
    """Its first sentence is the one that clients look for, before they send their history whole."""
    message = (
        f"{what} with id {wanted[:100]!r} not found. Responses are stored in memory, until the server "
        "restarts or --max-stored-mb is used up."
    )
    if what == "Previous response":
        return ApiError(400, message, _PREVIOUS)
    return ApiError(404, message, "input" if what == "Item" else None)


def own_code(error: ApiError) -> Json:
    """The code of an error, where Responses has one that Chat Completions lacks."""
    if error.status == 503:
        return {"code": "server_is_overloaded"}
    if error.field == _PREVIOUS and "not found" in error.message:
        return {"code": "previous_response_not_found"}
    return {}
