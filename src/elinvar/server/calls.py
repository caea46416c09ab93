"""The HTTP request or gRPC call that is being served, as logs name it."""

import string
from collections.abc import Iterable
from contextvars import ContextVar
from dataclasses import dataclass
from urllib.parse import quote

REQUEST_ID = "x-request-id"

_MAX_CHARS = 256


@dataclass(slots=True)
class Call:
    route: str
    """An HTTP method and a path, or a gRPC method."""
    client: str | None
    """The address that it came from."""
    request_id: str | None
    """The client's X-Request-Id, as printable ASCII."""
    is_refused: bool = False


current_call: ContextVar[Call | None] = ContextVar("current_call", default=None)
current_model: ContextVar[str | None] = ContextVar("current_model", default=None)
"""The one that has been picked, if there are several. The requests of one gRPC call may differ in it."""


def begin_call(route: str, client: str | None, headers: Iterable[tuple[str, str | bytes]]) -> Call:
    """Makes a call the current one, in this task and in those that it starts."""
    request_id = None
    for name, value in headers:
        if name == REQUEST_ID:
            request_id = quote(value[:_MAX_CHARS].strip(), safe=string.punctuation + " ")
            break
    call = Call(route[:_MAX_CHARS], client, request_id or None)
    current_call.set(call)
    current_model.set(None)
    return call


def call_fields() -> dict[str, str]:
    """The current call's X-Request-Id and model as fields of a log line, if it has them."""
    call = current_call.get()
    fields = {"request_id": call.request_id if call else None, "model": current_model.get()}
    return {name: value for name, value in fields.items() if value}
