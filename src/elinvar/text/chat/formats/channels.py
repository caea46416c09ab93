"""What the formats share in which a reply is a row of messages, each with a header that says what it is."""

import re
from abc import abstractmethod
from collections.abc import Mapping
from functools import partial
from typing import Literal, TypeAlias

from elinvar.text.chat.formats.base import CallFormat, Emit, ThinkingFormat
from elinvar.text.chat.lark import LarkWriter
from elinvar.text.chat.reader import Reader, Waiting
from elinvar.text.chat.tools import Tool

MessageKind: TypeAlias = Literal["thinking", "text", "call"]

MESSAGE = "<|message|>"
NEXT_MESSAGE = ("<|start|>", "assistant")
RECIPIENT = re.compile(r"to=([^\s<]+)")

_HEADER_STARTS = ("<|channel|>", "to=", MESSAGE)
_LONGEST_HEADER = 256


class ChannelFormat(CallFormat):
    """A call is a whole message, from its header on. The prompt has begun the first message's header."""

    marker = ""
    thinking: ThinkingFormat
    """Its start is a header, and its end is that of any message but the last."""
    between: tuple[str, ...]
    """What stands between one message's text and the next one's header."""
    answer_header: tuple[str, ...]
    preamble_header: tuple[str, ...]
    """Of text that comes before a call."""
    efforts: tuple[str, ...]
    """The reasoning efforts that the models know. Their templates pass on any word."""

    @abstractmethod
    def kind_of(self, header: str) -> MessageKind: ...

    @property
    def markers(self) -> list[str]:
        return [*self.thinking.markers, *self.between, *self.answer_header]

    def thinking_grammar(self, lark: LarkWriter, has_begun: bool) -> str:
        rest = f"{lark.text_until(self.thinking.end)} {lark.spell(*NEXT_MESSAGE)}"
        return rest if has_begun else f"({lark.spell(*self.thinking.start_pieces)} {rest})?"

    def parse_reply(
        self,
        reader: Reader,
        tools: Mapping[str, Tool],
        begun: MessageKind | None,
        is_structured: bool,
        emit: Emit,
    ) -> Waiting[None]:
        """`begun` is the kind of message that the prompt ends in, if it ends after a header."""
        kind = begun or (yield from self._open_message(reader, tools, emit))
        while True:
            if kind == "text" and is_structured and not (yield from reader.sees(*self.between)):
                return  # The rest is the answer, whatever it spells.
            if kind == "call":
                yield from reader.skip_space()
            sink = partial(emit, "thinking" if kind == "thinking" else "text")
            if not (yield from reader.verbatim_until([self.thinking.end], sink)):
                return
            if not (yield from reader.take(*NEXT_MESSAGE)):
                yield from reader.ends_within("".join(NEXT_MESSAGE))
            earlier = kind
            kind = yield from self._open_message(reader, tools, emit)
            if kind == earlier != "call" and (yield from reader.peek()):
                emit(kind, "\n\n")

    def read_header(self, reader: Reader) -> Waiting[str | None]:
        """Passes over a header and its end, or over nothing. One that is cut off reads as empty."""
        start = reader.mark()
        for opening in _HEADER_STARTS:
            if (yield from reader.sees(opening)):
                break
        else:
            return "" if (yield from reader.ends_within(" to=", *_HEADER_STARTS)) else None
        header = ""
        while not (yield from reader.take_exactly(MESSAGE)):
            if not (yield from reader.peek()):
                return ""
            header += reader.advance()
            if len(header) > _LONGEST_HEADER:
                reader.rewind(start)
                return None
        return header

    def _open_message(self, reader: Reader, tools: Mapping[str, Tool], emit: Emit) -> Waiting[MessageKind]:
        """Passes over a header, and over the call if it has one. A call to no known tool is text."""
        reader.release()
        header = yield from self.read_header(reader)
        kind = self.kind_of(header) if header else "text"
        if kind != "call":
            return kind
        reader.rewind(0)
        if (yield from self.parse_call(reader, tools, emit)):
            return "call"
        reader.rewind(0)
        return "text"
