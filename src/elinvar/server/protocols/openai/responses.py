"""POST /v1/responses, without stored state."""

import asyncio
import itertools
import time
import uuid
from dataclasses import replace

from starlette.requests import Request
from starlette.responses import Response

from elinvar.frontend.chat_request import ChatRequest
from elinvar.request.outputs import RequestOutput
from elinvar.server.content_blocks import Block, send_blocks
from elinvar.server.errors import ApiError
from elinvar.server.http import Json, named_sse, read_body
from elinvar.server.protocols.openai.response_input import ResponseBody
from elinvar.server.service import Service

_PREFIXES = {"thinking": "rs", "text": "msg", "call": "fc"}
_EVENTS = {"thinking": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


async def respond(service: Service, http: Request) -> Response:
    body = await read_body(service, http, ResponseBody)
    body.check_model(service)
    chat = await asyncio.to_thread(body.to_request, service)
    return await send_blocks(service, http, chat, _Writer(service, body, chat), "openai", bool(body.stream))


class _Writer:
    """The `BlockWriter` of Responses."""

    def __init__(self, service: Service, body: ResponseBody, chat: ChatRequest) -> None:
        self.id = f"resp_{uuid.uuid4().hex}"
        self._sequence_numbers = itertools.count()
        self._response: Json = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "model": service.name,
            "output": [],
            **dict.fromkeys(["error", "incomplete_details", "usage"]),
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "metadata": body.metadata or {},
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "store": False,
            "temperature": chat.request.params.temperature,
            "top_p": chat.request.params.top_p,
            "text": {"format": (body.text and body.text.format) or {"type": "text"}},
            "tool_choice": body.tool_choice or "auto",
            "tools": body.tools or [],
            "seed": chat.request.seed,
            "system_fingerprint": service.info.fingerprint,
        }

    def begin(self) -> bytes:
        return b"".join(self._event(name, response=self._response) for name in ("created", "in_progress"))

    def open(self, block: Block) -> bytes:
        item = self._item(block) | {"status": "in_progress"}
        if block.kind != "call":
            item["content"] = []
        item_added = self._event("output_item.added", output_index=block.index, item=item)
        return item_added + self._part_event("added", replace(block, text=""))

    def extend(self, block: Block, text: str) -> bytes:
        return self._event(f"{_EVENTS[block.kind]}.delta", **self._address(block), delta=text)

    def close(self, block: Block) -> bytes:
        whole = (
            {"name": block.name, "arguments": block.text} if block.kind == "call" else {"text": block.text}
        )
        return (
            self._event(f"{_EVENTS[block.kind]}.done", **self._address(block), **whole)
            + self._part_event("done", block)
            + self._event("output_item.done", output_index=block.index, item=self._item(block))
        )

    def end(self, blocks: list[Block], output: RequestOutput) -> bytes:
        response = self.whole(blocks, output)
        return self._event(response["status"], response=response)

    def fail(self, error: ApiError) -> bytes:
        failure = {"status": "failed", "error": {"code": "server_error", "message": error.message}}
        return self._event("failed", response=self._response | failure)

    def whole(self, blocks: list[Block], output: RequestOutput) -> Json:
        prompt_tokens = len(output.prompt_token_ids)
        (sample,) = output.outputs
        is_cut_off = sample.finish_reason == "length"
        return self._response | {
            "status": "incomplete" if is_cut_off else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut_off else None,
            "output": [self._item(block) for block in blocks],
            "usage": {
                "input_tokens": prompt_tokens,
                "input_tokens_details": {"cached_tokens": output.num_cached_tokens, "cache_write_tokens": 0},
                "output_tokens": len(sample.token_ids),
                # Clients need the field. Thinking is not counted apart from the rest.
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": prompt_tokens + len(sample.token_ids),
            },
        }

    def _event(self, name: str, /, **content: object) -> bytes:
        return named_sse(f"response.{name}", sequence_number=next(self._sequence_numbers), **content)

    def _part_event(self, what: str, block: Block) -> bytes:
        if block.kind == "call":
            return b""
        return self._event(f"content_part.{what}", **self._address(block), part=_part(block))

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
