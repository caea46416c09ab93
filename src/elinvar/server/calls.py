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


def begin_call(route: str, client: str | None, headers: Iterable[tuple[str, str | bytes]]) -> Call:
    """Makes a call the current one, in this task and in those that it starts."""
    request_id = None
    for name, value in headers:
        if name == REQUEST_ID:
            request_id = quote(value[:_MAX_CHARS].strip(), safe=string.punctuation + " ")
            break
    call = Call(route[:_MAX_CHARS], client, request_id or None)
    current_call.set(call)
    return call


def request_id_field() -> dict[str, str]:
    """The current call's X-Request-Id as a field of a log line, if it has one."""
    call = current_call.get()
    return {"request_id": call.request_id} if call and call.request_id else {}
