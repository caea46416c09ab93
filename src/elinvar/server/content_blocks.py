"""A reply as a list of blocks, each of thinking, of text or one call.

Responses and Messages both stream the opening, growth and closing of each.
"""

import io
from collections.abc import AsyncGenerator, Iterator
from dataclasses import dataclass, field
from typing import Literal, Protocol

from starlette.requests import Request
from starlette.responses import Response

from elinvar.frontend.answers import Answer
from elinvar.frontend.chat_request import ChatRequest
from elinvar.frontend.subscription import Arrived
from elinvar.server.errors import ApiError
from elinvar.server.generation import Generation
from elinvar.server.http import EventStream, collect, whole_response
from elinvar.server.serializing import Json, Pieces, json_pieces
from elinvar.server.service import Service
from elinvar.text.chat.reply import ReplyParser


@dataclass
class Block:
    index: int
    kind: Literal["thinking", "text", "call"]
    name: str = ""
    call_id: str = ""
    is_cut_off: bool = False
    content: io.StringIO = field(default_factory=lambda: io.StringIO(newline=""))

    @property
    def text(self) -> str:
        """For a call, its arguments."""
        return self.content.getvalue()


class BlockWriter(Protocol):
    """Writes a reply in one protocol. All methods but `whole` give server-sent events."""

    id: str
    repeats_blocks: bool
    """Whether a stream ends by repeating its text. Otherwise its blocks stay empty."""

    def begin(self) -> Pieces: ...

    def open(self, block: Block) -> Pieces: ...

    def extend(self, block: Block, text: str) -> Pieces: ...

    def close(self, block: Block) -> Pieces: ...

    def end(self, blocks: list[Block], answer: Answer) -> Pieces: ...

    def fail(self, error: ApiError) -> Pieces: ...

    def whole(self, blocks: list[Block], answer: Answer) -> Json: ...


async def send_blocks(
    service: Service, http: Request, chat: ChatRequest, writer: BlockWriter, protocol: str, streamed: bool
) -> Response:
    """Submits the request, and answers with its blocks in the writer's protocol."""
    generation = service.submit([chat.request], protocol, writer.id, streamed)
    reply = _BlockReply(chat, writer, keeps_text=writer.repeats_blocks or not streamed)
    if streamed:
        return EventStream(service, generation, reply.stream(generation))
    (answer,) = await collect(http, generation)
    return await whole_response(service, generation, reply.whole(answer))


class _BlockReply:
    def __init__(self, chat: ChatRequest, writer: BlockWriter, keeps_text: bool) -> None:
        self._chat = chat
        self._writer = writer
        self._keeps_text = keeps_text
        self._parser = ReplyParser(chat.reply_spec)
        self._blocks: list[Block] = []
        self._calls = 0

    def whole(self, answer: Answer) -> Pieces:
        (sample,) = answer.samples
        for _ in self._push(sample.text, sample.finish_reason):
            pass  # Only the blocks are wanted, not their events.
        yield from json_pieces(self._writer.whole(self._blocks, answer))

    async def stream(self, generation: Generation) -> AsyncGenerator[Pieces, None]:
        yield self._writer.begin()
        try:
            async for page in generation.pages():
                yield self._events(page)
            yield self._writer.end(self._blocks, generation.answers[0])
        except ApiError as error:
            yield self._writer.fail(error)

    def _events(self, page: Arrived) -> Pieces:
        for _, event in page:
            for pieces in self._push(event.text, event.finish_reason):
                yield from pieces

    def _push(self, text: str, finish_reason: str | None) -> Iterator[Pieces]:
        """Adds text to the blocks, and yields the server-sent events for that, each to be read at once."""
        blocks = self._blocks
        for piece in self._parser.push(text, is_last=finish_reason is not None):
            if piece.kind == "call":
                call_id = self._chat.call_id(self._chat.request.seed, self._calls)
                self._calls += 1
                yield from self._open(Block(len(blocks), "call", name=piece.text, call_id=call_id))
                continue
            continues_block = blocks and blocks[-1].kind == piece.kind
            if piece.kind != "arguments" and not continues_block:
                yield from self._open(Block(len(blocks), piece.kind))
            if self._keeps_text:
                blocks[-1].content.write(piece.text)
            yield self._writer.extend(blocks[-1], piece.text)
        if finish_reason and blocks:
            blocks[-1].is_cut_off = finish_reason == "length"
            yield self._writer.close(blocks[-1])

    def _open(self, block: Block) -> Iterator[Pieces]:
        if self._blocks:
            yield self._writer.close(self._blocks[-1])
        self._blocks.append(block)
        yield self._writer.open(block)
