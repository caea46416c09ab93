"""Counts and logs the requests that are answered with an error."""

import logging
from http.client import responses

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from elinvar.server.calls import REQUEST_ID, begin_call, call_fields, current_call, current_model
from elinvar.server.errors import CANCELLED, ApiError
from elinvar.server.metrics import Metrics

_log = logging.getLogger("elinvar.requests")

_MAX_MESSAGE_CHARS = 500


def record_refusal(metrics: Metrics, error: ApiError) -> None:
    """Counts an error reply, and gives it one log line."""
    metrics.count_refusal(error.status, current_model.get())
    fields: dict[str, object] = {**call_fields()}
    if call := current_call.get():
        call.is_refused = True
        fields |= {"route": call.route, "client": call.client}
    fields |= {"status": error.status, "error": error.message[:_MAX_MESSAGE_CHARS]}
    _log.log(logging.WARNING if error.status >= 500 else logging.INFO, "refused", extra={"fields": fields})


def with_calls(metrics: Metrics, app: ASGIApp) -> ASGIApp:
    """Makes each request the current call, echoes its id, and records an error that no route has."""

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        client = scope["client"][0] if scope["client"] else None
        headers = [(name, value.encode("latin-1")) for name, value in Headers(scope=scope).items()]
        call = begin_call(f"{scope['method']} {scope['path']}", client, headers)

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                status = message["status"]
                if status >= 400 and status != CANCELLED and not call.is_refused:
                    record_refusal(metrics, ApiError(status, responses.get(status, "")))
                if call.request_id:
                    MutableHeaders(scope=message)[REQUEST_ID] = call.request_id
            await send(message)

        await app(scope, receive, send_with_id)

    return serve
