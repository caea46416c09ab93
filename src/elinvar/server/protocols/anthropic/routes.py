"""POST /v1/messages and /v1/messages/count_tokens"""

import uuid

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from elinvar.frontend.answers import Answer
from elinvar.request.events import Logprob
from elinvar.server.content_blocks import Block, arguments_object, send_blocks
from elinvar.server.errors import ApiError, ContextFull
from elinvar.server.http import json_response, prepare
from elinvar.server.protocols.anthropic.bodies import PreparedMessage, count_tokens, read_messages
from elinvar.server.routing import routes
from elinvar.server.serializing import Json, Pieces, lazy, named_sse
from elinvar.server.server import Server
from elinvar.server.service import Service

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_DELTAS = {
    "thinking": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_LIMITS = {"max_tokens": "max_tokens", "max_model_len": "model_context_window_exceeded"}


def anthropic_routes(server: Server) -> list[Route]:
    table = [("POST", "/v1/messages", _create), ("POST", "/v1/messages/count_tokens", _count_tokens)]
    return routes(
        server, table, lambda error: json_response({"type": "error", "error": _error(error)}, error.status)
    )


def _error(error: ApiError) -> Json:
    message = error.message
    if isinstance(error, ContextFull):
        # Claude Code looks for these words, and shortens its history by the difference.
        most = min(error.limit, error.prompt_tokens - 1)
        message = f"prompt is too long: {error.prompt_tokens} tokens > {most} maximum ({message})"
    return {"type": _ERROR_TYPES.get(error.status, "invalid_request_error"), "message": message}


async def _create(service: Service, http: Request) -> Response:
    prepared = await prepare(service, http, read_messages)
    writer = _Writer(service, prepared)
    return await send_blocks(service, http, prepared.chat, writer, "anthropic", prepared.stream)


async def _count_tokens(service: Service, http: Request) -> Response:
    return json_response({"input_tokens": await prepare(service, http, count_tokens)})


class _Writer:
    """The `BlockWriter` of Messages."""

    repeats_blocks = False

    def __init__(self, service: Service, prepared: PreparedMessage) -> None:
        request = prepared.chat.request
        self.id = f"msg_{uuid.uuid4().hex}"
        self._message: Json = {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": service.model.name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(len(request.prompt), cached=0, generated=0),
            "seed": request.seed,
            "system_fingerprint": service.fingerprint,
        }
        edits = prepared.applied_edits
        self._edits: Json = {} if edits is None else {"context_management": {"applied_edits": edits}}

    def begin(self) -> Pieces:
        return named_sse("message_start", message=self._message)

    def open(self, block: Block) -> Pieces:
        return named_sse("content_block_start", index=block.index, content_block=_content(block))

    def extend(self, block: Block, text: str, logprobs: list[Logprob]) -> Pieces:
        kind, field = _DELTAS[block.kind]
        return named_sse("content_block_delta", index=block.index, delta={"type": kind, field: text})

    def close(self, block: Block) -> Pieces:
        return named_sse("content_block_stop", index=block.index)

    def keep_alive(self, block: Block | None) -> Pieces:
        return named_sse("ping")

    def end(self, blocks: list[Block]) -> Pieces:
        delta = {name: self._message[name] for name in ("stop_reason", "stop_sequence")}
        yield from named_sse("message_delta", delta=delta, usage=self._message["usage"], **self._edits)
        yield from named_sse("message_stop")

    def fail(self, error: ApiError) -> Pieces:
        return named_sse("error", error=_error(error))

    def finish(self, blocks: list[Block], answer: Answer) -> None:
        (sample,) = answer.samples
        if sample.finish_reason == "length":
            reason = _LIMITS[str(sample.stop_reason)]
        elif any(block.kind == "call" for block in blocks):
            reason = "tool_use"
        else:
            reason = "stop_sequence" if isinstance(sample.stop_reason, str) else "end_turn"
        self._message |= {
            "stop_reason": reason,
            "stop_sequence": sample.stop_reason if reason == "stop_sequence" else None,
            "usage": _usage(len(answer.request.prompt), answer.cached_tokens, sample.length),
        }

    def whole(self, blocks: list[Block]) -> Json:
        return self._message | self._edits | {"content": lazy(map(_content, blocks), len(blocks))}


def _usage(prompt: int, cached: int, generated: int) -> Json:
    """Clients add the three counts of the input, so `input_tokens` leaves out those that were cached."""
    return {
        "input_tokens": prompt - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": generated,
    }


def _content(block: Block) -> Json:
    if block.kind == "call":
        arguments = arguments_object(block.text)
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}
    if block.kind == "thinking":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}
