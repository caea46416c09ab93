"""A reply as a list of blocks, each of thinking, of text or one call.

Responses and Messages both stream the opening, growth and closing of each.
"""

import io
from collections.abc import AsyncGenerator, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal, Protocol

import msgspec
import pydantic_core
from starlette.requests import Request
from starlette.responses import Response

from elinvar.frontend.answers import Answer
from elinvar.frontend.chat_request import ChatRequest
from elinvar.frontend.packed import PackedList
from elinvar.frontend.subscription import Arrived
from elinvar.request.events import Logprob
from elinvar.server.errors import ApiError
from elinvar.server.generation import Generation
from elinvar.server.http import EventStream, collect, whole_response
from elinvar.server.serializing import Json, Pieces, json_pieces
from elinvar.server.service import Service
from elinvar.server.text_logprobs import TextLogprobs, token_texts
from elinvar.text.chat.reply import ReplyParser
from elinvar.text.tokenizer import Tokenizer

_LOGPROBS = msgspec.msgpack.Decoder(Logprob)


@dataclass
class Block:
    index: int
    kind: Literal["thinking", "text", "call"]
    name: str = ""
    call_id: str = ""
    is_cut_off: bool = False
    content: io.StringIO = field(default_factory=lambda: io.StringIO(newline=""))
    logprobs: PackedList[Logprob] = field(default_factory=lambda: PackedList(_LOGPROBS))
    """Those of a text's tokens, if the request asks for them."""

    @property
    def text(self) -> str:
        """For a call, its arguments."""
        return self.content.getvalue()


def arguments_object(arguments: str) -> Json:
    """A call's input. One that was cut off keeps its whole members, and what is no object stays text."""
    try:
        parsed = pydantic_core.from_json(arguments or "{}", allow_partial=True, allow_inf_nan=False)
    except ValueError:
        parsed = None
    return parsed if isinstance(parsed, dict) else {"invalid_json": arguments}


class BlockWriter(Protocol):
    """Writes a reply in one protocol. Its `Pieces` are server-sent events."""

    id: str
    repeats_blocks: bool
    """Whether a stream ends by repeating its text. Otherwise its blocks stay empty."""

    def begin(self) -> Pieces: ...

    def open(self, block: Block) -> Pieces: ...

    def extend(self, block: Block, text: str, logprobs: list[Logprob]) -> Pieces: ...

    def close(self, block: Block) -> Pieces: ...

    def keep_alive(self, block: Block | None) -> Pieces:
        """Fills a silence, in which `block` is open."""

    def finish(self, blocks: list[Block], answer: Answer) -> None:
        """Takes the outcome, on the event loop, before `end` or `whole`."""

    def end(self, blocks: list[Block]) -> Pieces: ...

    def fail(self, error: ApiError) -> Pieces: ...

    def whole(self, blocks: list[Block]) -> Json: ...


async def send_blocks(
    service: Service, http: Request, chat: ChatRequest, writer: BlockWriter, protocol: str, streamed: bool
) -> Response:
    """Submits the request, and answers with its blocks in the writer's protocol."""
    generation = service.submit([chat.request], protocol, writer.id, streamed)
    reply = _BlockReply(chat, writer, keeps_text=writer.repeats_blocks or not streamed)
    if streamed:
        # The blocks keep log-probabilities until the end, which has to count against the request's memory.
        generation.answers[0].is_kept = chat.request.params.logprobs is not None
        return EventStream(service, generation, reply.stream(generation), keep_alive=reply.keep_alive)
    (answer,) = await collect(http, generation)
    with service.admission.answering():
        blocks = await generation.aside(reply.parse, service.model.tokenizer, answer)
    writer.finish(blocks, answer)
    return await whole_response(service, generation, json_pieces(writer.whole(blocks)))


class _BlockReply:
    def __init__(self, chat: ChatRequest, writer: BlockWriter, keeps_text: bool) -> None:
        self._chat = chat
        self._writer = writer
        self._keeps_text = keeps_text
        self._parser = ReplyParser(chat.reply_spec)
        self._blocks: list[Block] = []
        self._calls = 0
        self._has_ended = False
        self._text_logprobs = TextLogprobs()

    def parse(self, tokenizer: Tokenizer, answer: Answer) -> list[Block]:
        """The blocks of a whole answer."""
        (sample,) = answer.samples
        runs: Iterable[tuple[str, Logprob | None]] = [(sample.text, None)]
        count = 1
        if sample.logprobs:
            runs = zip(token_texts(tokenizer, answer.request, sample), sample.logprobs, strict=True)
            count = len(sample.logprobs)
        for number, (text, logprob) in enumerate(runs, 1):
            for _ in self._push(text, logprob, sample.finish_reason if number == count else None):
                pass  # Only the blocks are wanted, not their events.
        return self._blocks

    def keep_alive(self) -> Pieces:
        if self._has_ended:
            return iter([b": keep-alive\n\n"])
        return self._writer.keep_alive(self._blocks[-1] if self._blocks else None)

    async def stream(self, generation: Generation) -> AsyncGenerator[Pieces, None]:
        yield self._writer.begin()
        try:
            async for page in generation.pages():
                yield self._events(page)
            self._writer.finish(self._blocks, generation.answers[0])
            yield self._writer.end(self._blocks)
        except ApiError as error:
            self._has_ended = True
            yield self._writer.fail(error)

    def _events(self, page: Arrived) -> Pieces:
        for _, event in page:
            for pieces in self._push(event.text, event.logprob, event.finish_reason):
                yield from pieces

    def _push(self, text: str, logprob: Logprob | None, finish_reason: str | None) -> Iterator[Pieces]:
        """Adds text to the blocks, and yields the server-sent events for that, each to be read at once."""
        blocks = self._blocks
        self._has_ended = finish_reason is not None
        if logprob:
            self._text_logprobs.add(logprob, text)
        is_cut = finish_reason not in (None, "stop")
        for piece in self._parser.push(text, finish_reason is not None, is_cut):
            logprobs = self._text_logprobs.take(piece)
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
            for each in logprobs:
                blocks[-1].logprobs.append(each)
            yield self._writer.extend(blocks[-1], piece.text, logprobs)
        if finish_reason and blocks:
            blocks[-1].is_cut_off = finish_reason == "length"
            yield self._writer.close(blocks[-1])

    def _open(self, block: Block) -> Iterator[Pieces]:
        if self._blocks:
            yield self._writer.close(self._blocks[-1])
        self._blocks.append(block)
        yield self._writer.open(block)
