"""Separates a reply's thinking, text and tool calls, as it arrives."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

from elinvar.text.chat.formats.base import CallFormat, PieceKind, ThinkingFormat
from elinvar.text.chat.reader import Reader, Waiting
from elinvar.text.chat.tools import Tool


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

    @property
    def markers(self) -> list[str]:
        markers = [self.thinking.start, self.thinking.end] if self.thinking else []
        return markers + self.calls.markers if self.calls else markers


class ReplyParser:
    """Parses one reply. What it finds does not depend on how the text is cut."""

    def __init__(self, spec: ReplySpec) -> None:
        self._spec = spec
        self._reader = Reader()
        self._pieces: list[Piece] = []
        self._parsing = self._parse()

    def push(self, text: str, is_last: bool) -> list[Piece]:
        """Takes more of the reply, and returns the pieces that have become certain."""
        self._reader.text += text
        self._reader.ended = is_last
        next(self._parsing, None)
        pieces, self._pieces = self._pieces, []
        return pieces

    def _emit(self, kind: PieceKind, text: str) -> None:
        if kind != "call" and self._pieces and self._pieces[-1].kind == kind:
            self._pieces[-1].text += text
        elif text:
            self._pieces.append(Piece(kind, text))

    def _parse(self) -> Waiting[None]:
        spec = self._spec
        if spec.thinking:
            yield from spec.thinking.parse(self._reader, spec.thinking_has_begun, self._emit)
        if spec.calls and (spec.calls.marker_is_optional or spec.is_structured):
            yield from self._opening_calls(spec.calls)
        elif spec.calls:
            yield from self._text_and_calls(spec.calls)
        yield from self._reader.until(None, partial(self._emit, "text"))

    def _opening_calls(self, calls: CallFormat) -> Waiting[None]:
        """Parses calls only if the reply begins with one."""
        reader = self._reader
        start = reader.at
        may_call = (yield from reader.take(calls.marker)) or calls.marker_is_optional
        if not (may_call and (yield from calls.parse_calls(reader, self._spec.tools, self._emit))):
            reader.at = start

    def _text_and_calls(self, calls: CallFormat) -> Waiting[None]:
        reader = self._reader
        while (yield from reader.until(calls.marker, partial(self._emit, "text"))):
            after_marker = reader.at
            if not (yield from calls.parse_calls(reader, self._spec.tools, self._emit)):
                # The marker was text after all, and so was the whitespace before it.
                before_marker = reader.text[: after_marker - len(calls.marker)]
                self._emit("text", reader.text[len(before_marker.rstrip()) : after_marker])
                reader.at = after_marker
