"""POST /v1/responses, without stored state."""

import itertools
import time
import uuid

from starlette.requests import Request
from starlette.responses import Response

from elinvar.frontend.answers import Answer
from elinvar.server.content_blocks import Block, send_blocks
from elinvar.server.errors import ApiError
from elinvar.server.http import prepare
from elinvar.server.protocols.openai.response_input import PreparedResponse, read_response
from elinvar.server.serializing import Json, Pieces, lazy, named_sse
from elinvar.server.service import Service

_PREFIXES = {"thinking": "rs", "text": "msg", "call": "fc"}
_EVENTS = {"thinking": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


async def respond(service: Service, http: Request) -> Response:
    prepared = await prepare(service, http, read_response)
    writer = _Writer(service, prepared)
    return await send_blocks(service, http, prepared.chat, writer, "openai", prepared.stream)


class _Writer:
    """The `BlockWriter` of Responses."""

    repeats_blocks = True

    def __init__(self, service: Service, prepared: PreparedResponse) -> None:
        self.id = f"resp_{uuid.uuid4().hex}"
        self._sequence_numbers = itertools.count()
        self._response: Json = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "model": service.model.name,
            "output": [],
            **dict.fromkeys(["error", "incomplete_details", "usage"]),
            **prepared.repeated,
            "seed": prepared.chat.request.seed,
            "system_fingerprint": service.model.info.fingerprint,
        }

    def begin(self) -> Pieces:
        for name in ("created", "in_progress"):
            yield from self._event(name, response=self._response)

    def open(self, block: Block) -> Pieces:
        item = self._item(block) | {"status": "in_progress"}
        if block.kind != "call":
            item["content"] = []
        yield from self._event("output_item.added", output_index=block.index, item=item)
        yield from self._part_event("added", block)

    def extend(self, block: Block, text: str) -> Pieces:
        return self._event(f"{_EVENTS[block.kind]}.delta", **self._address(block), delta=text)

    def close(self, block: Block) -> Pieces:
        whole = (
            {"name": block.name, "arguments": block.text} if block.kind == "call" else {"text": block.text}
        )
        yield from self._event(f"{_EVENTS[block.kind]}.done", **self._address(block), **whole)
        yield from self._part_event("done", block)
        yield from self._event("output_item.done", output_index=block.index, item=self._item(block))

    def end(self, blocks: list[Block], answer: Answer) -> Pieces:
        response = self.whole(blocks, answer)
        return self._event(response["status"], response=response)

    def fail(self, error: ApiError) -> Pieces:
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        failure = {"status": "failed", "error": {"code": code, "message": error.message}}
        return self._event("failed", response=self._response | failure)

    def whole(self, blocks: list[Block], answer: Answer) -> Json:
        prompt_tokens = len(answer.request.prompt)
        (sample,) = answer.samples
        is_cut_off = sample.finish_reason == "length"
        return self._response | {
            "status": "incomplete" if is_cut_off else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut_off else None,
            "output": lazy(map(self._item, blocks), len(blocks)),
            "usage": {
                "input_tokens": prompt_tokens,
                "input_tokens_details": {"cached_tokens": answer.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": sample.length,
                # Clients need the field. Thinking is not counted apart from the rest.
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": prompt_tokens + sample.length,
            },
        }

    def _event(self, name: str, /, **content: object) -> Pieces:
        return named_sse(f"response.{name}", sequence_number=next(self._sequence_numbers), **content)

    def _part_event(self, what: str, block: Block) -> Pieces:
        if block.kind != "call":
            yield from self._event(f"content_part.{what}", **self._address(block), part=_part(block))

    def _item_id(self, block: Block) -> str:
        return f"{self.id.replace('resp', _PREFIXES[block.kind])}{block.index}"

    def _address(self, block: Block) -> Json:
        """The fields by which an event says which item it is about."""
        address = {"item_id": self._item_id(block), "output_index": block.index}
        return address if block.kind == "call" else address | {"content_index": 0, "logprobs": []}

    def _item(self, block: Block) -> Json:
        item: Json = {"id": self._item_id(block), "status": "incomplete" if block.is_cut_off else "completed"}
        if block.kind == "call":
            return item | {
                "type": "function_call",
                "call_id": block.call_id,
                "name": block.name,
                "arguments": block.text,
            }
        if block.kind == "thinking":
            return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
        return item | {"type": "message", "role": "assistant", "content": [_part(block)]}


def _part(block: Block) -> Json:
    part: Json = {"type": _EVENTS[block.kind], "text": block.text}
    return part | {"annotations": [], "logprobs": []} if block.kind == "text" else part
