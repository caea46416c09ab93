"""A reply as a list of blocks, each of thinking, of text or one call.

Responses and Messages both stream the opening, growth and closing of each.
"""

from collections.abc import AsyncGenerator, Iterator
from dataclasses import dataclass
from typing import Literal, Protocol

from starlette.requests import Request
from starlette.responses import Response

from elinvar.frontend.chat_request import ChatRequest
from elinvar.frontend.subscription import Subscription
from elinvar.request.outputs import RequestOutput
from elinvar.server.errors import ApiError, raise_if_failed
from elinvar.server.http import EventStream, Json, collect, json_response
from elinvar.server.service import Service
from elinvar.text.chat.reply import ReplyParser


@dataclass
class Block:
    index: int
    kind: Literal["thinking", "text", "call"]
    text: str = ""
    """For a call, its arguments."""
    name: str = ""
    call_id: str = ""
    is_cut_off: bool = False


class BlockWriter(Protocol):
    """Writes a reply in one protocol. All methods but `whole` return server-sent events."""

    id: str

    def begin(self) -> bytes: ...

    def open(self, block: Block) -> bytes: ...

    def extend(self, block: Block, text: str) -> bytes: ...

    def close(self, block: Block) -> bytes: ...

    def end(self, blocks: list[Block], output: RequestOutput) -> bytes: ...

    def fail(self, error: ApiError) -> bytes: ...

    def whole(self, blocks: list[Block], output: RequestOutput) -> Json: ...


async def send_blocks(
    service: Service, http: Request, chat: ChatRequest, writer: BlockWriter, protocol: str, streamed: bool
) -> Response:
    """Submits the request, and answers with its blocks in the writer's protocol."""
    subscription = service.submit([chat.request], protocol, writer.id, streamed)
    reply = _BlockReply(chat, writer)
    if streamed:
        return EventStream(service, subscription, reply.stream(subscription))
    (output,) = await collect(http, subscription)
    (sample,) = output.outputs
    for _ in reply.push(sample.text, sample.finish_reason):
        pass  # Only the blocks are wanted, not their events.
    return json_response(writer.whole(reply.blocks, output))


class _BlockReply:
    def __init__(self, chat: ChatRequest, writer: BlockWriter) -> None:
        self.blocks: list[Block] = []
        self._chat = chat
        self._writer = writer
        self._parser = ReplyParser(chat.reply_spec)

    async def stream(self, subscription: Subscription) -> AsyncGenerator[bytes, None]:
        yield self._writer.begin()
        try:
            async for events in subscription:
                for _, event in events:
                    raise_if_failed(event)
                    if chunk := b"".join(self.push(event.text, event.finish_reason)):
                        yield chunk
            yield self._writer.end(self.blocks, subscription.outputs[0])
        except ApiError as error:
            yield self._writer.fail(error)

    def push(self, text: str, finish_reason: str | None) -> Iterator[bytes]:
        """Adds text to the blocks, and yields the server-sent events for that."""
        for piece in self._parser.push(text, is_last=finish_reason is not None):
            if piece.kind == "call":
                calls = sum(1 for block in self.blocks if block.kind == "call")
                call_id = self._chat.call_id(self._chat.request.seed, calls)
                yield from self._open(Block(len(self.blocks), "call", name=piece.text, call_id=call_id))
                continue
            continues_block = self.blocks and self.blocks[-1].kind == piece.kind
            if piece.kind != "arguments" and not continues_block:
                yield from self._open(Block(len(self.blocks), piece.kind))
            self.blocks[-1].text += piece.text
            yield self._writer.extend(self.blocks[-1], piece.text)
        if finish_reason and self.blocks:
            self.blocks[-1].is_cut_off = finish_reason == "length"
            yield self._writer.close(self.blocks[-1])

    def _open(self, block: Block) -> Iterator[bytes]:
        if self.blocks:
            yield self._writer.close(self.blocks[-1])
        self.blocks.append(block)
        yield self._writer.open(block)
