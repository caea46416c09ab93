"""POST /v1/messages and /v1/messages/count_tokens"""

import uuid

import pydantic_core
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from elinvar.frontend.answers import Answer
from elinvar.frontend.chat_request import ChatRequest
from elinvar.server.content_blocks import Block, send_blocks
from elinvar.server.errors import ApiError
from elinvar.server.http import json_response, prepare
from elinvar.server.protocols.anthropic.bodies import count_tokens, read_messages
from elinvar.server.routing import routes
from elinvar.server.serializing import Json, Pieces, lazy, named_sse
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


def anthropic_routes(service: Service) -> list[Route]:
    table = [("POST", "/v1/messages", _create), ("POST", "/v1/messages/count_tokens", _count_tokens)]
    return routes(
        service, table, lambda error: json_response({"type": "error", "error": _error(error)}, error.status)
    )


def _error(error: ApiError) -> Json:
    return {"type": _ERROR_TYPES.get(error.status, "invalid_request_error"), "message": error.message}


async def _create(service: Service, http: Request) -> Response:
    chat, streamed = await prepare(service, http, read_messages)
    return await send_blocks(service, http, chat, _Writer(service, chat), "anthropic", streamed)


async def _count_tokens(service: Service, http: Request) -> Response:
    return json_response({"input_tokens": await prepare(service, http, count_tokens)})


class _Writer:
    """The `BlockWriter` of Messages."""

    repeats_blocks = False

    def __init__(self, service: Service, chat: ChatRequest) -> None:
        self.id = f"msg_{uuid.uuid4().hex}"
        self._message: Json = {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": service.model.name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {"input_tokens": len(chat.request.prompt), "output_tokens": 0},
            "seed": chat.request.seed,
            "system_fingerprint": service.model.info.fingerprint,
        }

    def begin(self) -> Pieces:
        return named_sse("message_start", message=self._message)

    def open(self, block: Block) -> Pieces:
        return named_sse("content_block_start", index=block.index, content_block=_content(block))

    def extend(self, block: Block, text: str) -> Pieces:
        kind, field = _DELTAS[block.kind]
        return named_sse("content_block_delta", index=block.index, delta={"type": kind, field: text})

    def close(self, block: Block) -> Pieces:
        return named_sse("content_block_stop", index=block.index)

    def end(self, blocks: list[Block], answer: Answer) -> Pieces:
        message = self.whole(blocks, answer)
        delta = {name: message[name] for name in ("stop_reason", "stop_sequence")}
        yield from named_sse("message_delta", delta=delta, usage=message["usage"])
        yield from named_sse("message_stop")

    def fail(self, error: ApiError) -> Pieces:
        return named_sse("error", error=_error(error))

    def whole(self, blocks: list[Block], answer: Answer) -> Json:
        (sample,) = answer.samples
        if sample.finish_reason == "length":
            reason = _LIMITS[str(sample.stop_reason)]
        elif any(block.kind == "call" for block in blocks):
            reason = "tool_use"
        else:
            reason = "stop_sequence" if isinstance(sample.stop_reason, str) else "end_turn"
        return self._message | {
            "content": lazy(map(_content, blocks), len(blocks)),
            "stop_reason": reason,
            "stop_sequence": sample.stop_reason if reason == "stop_sequence" else None,
            "usage": self._message["usage"] | {"output_tokens": sample.length},
        }


def _content(block: Block) -> Json:
    if block.kind == "call":
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": _as_object(block.text)}
    if block.kind == "thinking":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}


def _as_object(arguments: str) -> Json:
    """A call's input. One that was cut off keeps its whole members, and what is no object stays text."""
    try:
        parsed = pydantic_core.from_json(arguments or "{}", allow_partial=True, allow_inf_nan=False)
    except ValueError:
        parsed = None
    return parsed if isinstance(parsed, dict) else {"invalid_json": arguments}
