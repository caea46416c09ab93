"""Separates a reply's thinking, text and tool calls, as it arrives."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

from elinvar.text.chat.formats.base import CallFormat, PieceKind, ThinkingFormat
from elinvar.text.chat.formats.channels import ChannelFormat, MessageKind
from elinvar.text.chat.reader import Reader, Waiting
from elinvar.text.chat.tools import Tool

# What only looked like a call is read again, since a real one may begin inside it. Past this many
# characters in a reply it is plain text, or markers nested in each other would take quadratic time.
_MAX_REREAD = 1 << 16


@dataclass
class Piece:
    """A run of one kind. A "call" is a tool's whole name, and the "arguments" after it are its own."""

    kind: PieceKind
    text: str


@dataclass(frozen=True, kw_only=True)
class ReplySpec:
    """What one reply may hold besides text. By default, nothing."""

    thinking: ThinkingFormat | None = None
    thinking_has_begun: bool = False
    """The prompt has opened the thinking."""
    calls: CallFormat | None = None
    tools: Mapping[str, Tool] = field(default_factory=dict)
    """The callable tools, by name. What looks like a call to another is text."""
    is_structured: bool = False
    """The text follows a schema or a grammar, so a marker inside it is just text."""
    channels: ChannelFormat | None = None
    """The reply is a row of messages. Without `thinking`, the prompt has passed the answer's header."""

    @property
    def markers(self) -> list[str]:
        formats = (self.thinking, self.calls, self.channels)
        return [marker for each in formats if each for marker in each.markers]


class ReplyParser:
    """Parses one reply. What it finds does not depend on how the text is cut."""

    def __init__(self, spec: ReplySpec) -> None:
        self._spec = spec
        self._reader = Reader()
        self._found: list[tuple[PieceKind, list[str]]] = []
        self._parsing = self._parse()

    def push(self, text: str, is_last: bool, is_cut: bool = False) -> list[Piece]:
        """Takes more of the reply, and returns the pieces that have become certain.

        A reply `is_cut` if it ends before the model has finished, as at `max_tokens`.
        """
        self._reader.push(text, is_last and not is_cut)
        next(self._parsing, None)
        if is_last and is_cut:
            self._finish_cut()
        pieces = [Piece(kind, "".join(texts)) for kind, texts in self._found]
        self._found.clear()
        return pieces

    def _finish_cut(self) -> None:
        """Gives up what was held back, except text that may be the start of markup."""
        certain, self._found = self._found, []
        self._reader.push("", is_last=True)
        next(self._parsing, None)
        held, self._found = self._found, certain
        for kind, texts in held:
            text = "".join(texts)
            if kind != "text" or not self._may_be_markup(text.strip()):
                self._emit(kind, text)

    def _may_be_markup(self, held: str) -> bool:
        spec = self._spec
        if spec.calls or spec.channels:
            return bool(held)
        return spec.thinking is not None and held.startswith(spec.thinking.start_pieces[0])

    def _emit(self, kind: PieceKind, text: str) -> None:
        if kind != "call" and self._found and self._found[-1][0] == kind:
            self._found[-1][1].append(text)
        elif text:
            self._found.append((kind, [text]))

    def _parse(self) -> Waiting[None]:
        spec = self._spec
        if spec.channels:
            begun: MessageKind | None = "text"
            if spec.thinking:
                begun = "thinking" if spec.thinking_has_begun else None
            yield from spec.channels.parse_reply(
                self._reader, spec.tools, begun, spec.is_structured, self._emit
            )
        else:
            yield from self._thinking_and_calls()
        yield from self._reader.rest(partial(self._emit, "text"))

    def _thinking_and_calls(self) -> Waiting[None]:
        spec = self._spec
        if spec.thinking:
            yield from spec.thinking.parse(self._reader, spec.thinking_has_begun, self._emit)
        if spec.calls and (spec.calls.marker_is_optional or spec.is_structured):
            yield from self._opening_calls(spec.calls)
        elif spec.calls:
            yield from self._text_and_calls(spec.calls)

    def _opening_calls(self, calls: CallFormat) -> Waiting[None]:
        """Parses calls only if the reply begins with one."""
        reader = self._reader
        start = reader.mark()
        may_call = (yield from reader.take(calls.marker)) or calls.marker_is_optional
        if not (may_call and (yield from calls.parse_calls(reader, self._spec.tools, self._emit))):
            reader.rewind(start)

    def _text_and_calls(self, calls: CallFormat) -> Waiting[None]:
        reader = self._reader
        rereadable = _MAX_REREAD
        while (yield from reader.until(calls.marker, partial(self._emit, "text"))):
            after_marker = reader.mark()
            if (yield from calls.parse_calls(reader, self._spec.tools, self._emit)):
                continue
            # The marker was text after all, and so was the whitespace before it.
            false_call = reader.since(after_marker)
            if len(false_call) <= rereadable:
                rereadable -= len(false_call)
                reader.rewind(after_marker)
            self._emit("text", reader.release())
