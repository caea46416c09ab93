"""A response, whole or as events."""

import itertools
import logging
import time
from functools import partial

from elinvar.frontend.answers import Answer
from elinvar.frontend.assistant_message import custom_input
from elinvar.request.events import Logprob
from elinvar.server.content_blocks import Block, arguments_object
from elinvar.server.errors import ApiError
from elinvar.server.protocols.openai.replies import logprob_json, token_text
from elinvar.server.protocols.openai.responses.body import PreparedResponse
from elinvar.server.protocols.openai.responses.stored_items import item_id
from elinvar.server.serializing import Encoded, Json, Pieces, lazy, named_sse
from elinvar.server.service import Service
from elinvar.server.store import StoredResponse

_log = logging.getLogger("elinvar.requests")

# By the type of an item: what its events are called, and the member that holds its text when it is done.
_EVENTS = {
    "reasoning": ("reasoning_text", "text"),
    "message": ("output_text", "text"),
    "function_call": ("function_call_arguments", "arguments"),
    "custom_tool_call": ("custom_tool_call_input", "input"),
}


class ResponseWriter:
    """The `BlockWriter` of Responses. It stores a response before the client learns of its end."""

    repeats_blocks = True

    def __init__(self, service: Service, response_id: str, prepared: PreparedResponse) -> None:
        self.id = response_id
        self._service = service
        self._prepared = prepared
        tokenizer = service.model.tokenizer
        self._score = partial(logprob_json, tokenizer, partial(token_text, tokenizer))
        self._sequence_numbers = itertools.count()
        self._outline: Json = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "model": service.model.name,
            "output": [],
            **dict.fromkeys(["error", "incomplete_details", "usage"]),
            "store": prepared.stored_input is not None,
            "seed": prepared.chat.request.seed,
            "system_fingerprint": service.fingerprint,
        }
        self._response = self._outline | prepared.repeated

    def begin(self) -> Pieces:
        for name in ("created", "in_progress"):
            yield from self._event(name, response=self._response)

    def open(self, block: Block) -> Pieces:
        item = self._item(block) | {"status": "in_progress"}
        if block.kind != "call":
            item["content"] = []
        yield from self._event("output_item.added", output_index=block.index, item=item)
        yield from self._part_event("added", block)

    def extend(self, block: Block, text: str, logprobs: list[Logprob]) -> Pieces:
        """Only a function's arguments are streamed as written. The other calls' are decoded at their end."""
        if block.kind != "call" or self._type_of(block) == "function_call":
            yield from self._delta(block, text, logprobs)

    def close(self, block: Block) -> Pieces:
        kind = self._type_of(block)
        text = custom_input(block.text) if kind == "custom_tool_call" else block.text
        if kind == "custom_tool_call":
            yield from self._delta(block, text, [])
        if kind in _EVENTS:
            name, member = _EVENTS[kind]
            whole: Json = {member: text}
            whole |= {"name": self._item(block)["name"]} if block.kind == "call" else self._scores(block)
            yield from self._event(f"{name}.done", **self._address(block), **whole)
        yield from self._part_event("done", block)
        yield from self._event("output_item.done", output_index=block.index, item=self._item(block))

    def keep_alive(self, block: Block | None) -> Pieces:
        """An event, since Codex's idle timer ignores comments. SDKs start over at `response.in_progress`."""
        if block is None:
            return self._event("in_progress", response=self._outline)
        if self._type_of(block) in _EVENTS:
            return self._delta(block, "", [])
        return named_sse("keepalive", sequence_number=next(self._sequence_numbers))

    def finish(self, blocks: list[Block], answer: Answer) -> None:
        prompt_tokens = len(answer.request.prompt)
        (sample,) = answer.samples
        is_cut_off = sample.finish_reason == "length" and answer.request.params.max_tokens != 0
        self._response |= {
            "status": "incomplete" if is_cut_off else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut_off else None,
            "usage": {
                "input_tokens": prompt_tokens,
                "input_tokens_details": {"cached_tokens": answer.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": sample.length,
                # Clients need the field. Thinking is not counted apart from the rest.
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": prompt_tokens + sample.length,
            },
        }
        if self._prepared.stored_input is None:
            return
        output = Encoded([self._item(block, has_logprobs=False) for block in blocks])
        stored = StoredResponse(self._response, self._prepared.stored_input, output)
        if not self._service.store.add(self.id, stored):
            self._response["store"] = False
            fields = {"id": self.id, "bytes": stored.nbytes}
            _log.info("too large to store (--max-stored-mb)", extra={"fields": fields})

    def end(self, blocks: list[Block]) -> Pieces:
        return self._event(self._response["status"], response=self.whole(blocks))

    def fail(self, error: ApiError) -> Pieces:
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        failure = {"status": "failed", "error": {"code": code, "message": error.message}}
        return self._event("failed", response=self._response | failure | {"store": False})

    def whole(self, blocks: list[Block]) -> Json:
        return self._response | {"output": lazy(map(self._item, blocks), len(blocks))}

    def _event(self, name: str, /, **content: object) -> Pieces:
        return named_sse(f"response.{name}", sequence_number=next(self._sequence_numbers), **content)

    def _delta(self, block: Block, text: str, logprobs: list[Logprob]) -> Pieces:
        name, _ = _EVENTS[self._type_of(block)]
        scores = {} if block.kind == "call" else {"logprobs": lazy(map(self._score, logprobs), len(logprobs))}
        return self._event(f"{name}.delta", **self._address(block), **scores, delta=text)

    def _part_event(self, what: str, block: Block) -> Pieces:
        if block.kind != "call":
            yield from self._event(f"content_part.{what}", **self._address(block), part=self._part(block))

    def _type_of(self, block: Block) -> str:
        if block.kind == "call":
            return self._prepared.callees[block.name].call_type
        return "reasoning" if block.kind == "thinking" else "message"

    def _address(self, block: Block) -> Json:
        """The fields by which an event says which item it is about."""
        address = {
            "item_id": item_id(self.id, self._type_of(block), block.index),
            "output_index": block.index,
        }
        return address if block.kind == "call" else address | {"content_index": 0}

    def _item(self, block: Block, has_logprobs: bool = True) -> Json:
        kind = self._type_of(block)
        item: Json = {
            "id": item_id(self.id, kind, block.index),
            "type": kind,
            "status": "incomplete" if block.is_cut_off else "completed",
        }
        if kind == "reasoning":
            return item | {"summary": [], "content": [self._part(block)]}
        if kind == "message":
            return item | {"role": "assistant", "content": [self._part(block, has_logprobs)]}
        item["call_id"] = block.call_id
        if kind == "tool_search_call":
            return item | {"execution": "client", "arguments": arguments_object(block.text)}
        callee = self._prepared.callees[block.name]
        item["name"] = callee.name
        if callee.namespace:
            item["namespace"] = callee.namespace
        return item | (
            {"arguments": block.text} if kind == "function_call" else {"input": custom_input(block.text)}
        )

    def _part(self, block: Block, has_logprobs: bool = True) -> Json:
        if block.kind == "thinking":
            return {"type": "reasoning_text", "text": block.text}
        scores = self._scores(block) if has_logprobs else {"logprobs": []}
        return {"type": "output_text", "text": block.text, "annotations": [], **scores}

    def _scores(self, block: Block) -> Json:
        return {"logprobs": lazy(map(self._score, block.logprobs), len(block.logprobs))}
