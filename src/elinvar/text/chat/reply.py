"""Separates a reply's thinking, text and tool calls, as it arrives."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import Literal, TypeAlias

from elinvar.text.chat.reader import Reader, Waiting
from elinvar.text.chat.tools import CallFormat

THINK, THINK_END = "<think>", "</think>"

Kind: TypeAlias = Literal["thinking", "text", "call", "arguments"]


@dataclass
class Piece:
    """A "call" has the tool's whole name, and the "arguments" after it are that call's."""

    kind: Kind
    text: str


@dataclass(frozen=True)
class ReplyForm:
    """What a reply may hold besides text."""

    thinking: Literal["may begin", "has begun"] | None = None
    calls: CallFormat | None = None
    names: Collection[str] = ()
    """Of the tools. What looks like a call to another is text."""
    has_format: bool = False
    """Its text follows a format, in which a marker is just text."""

    @property
    def markers(self) -> list[str]:
        return ([THINK, THINK_END] if self.thinking else []) + (self.calls.markers if self.calls else [])


class ReplyParser:
    def __init__(self, form: ReplyForm) -> None:
        self._form = form
        self._reader = Reader()
        self._pieces: list[Piece] = []
        self._parsing = self._parse()

    def push(self, text: str, is_last: bool) -> list[Piece]:
        self._reader.text += text
        self._reader.ended = is_last
        next(self._parsing, None)
        pieces, self._pieces = self._pieces, []
        return pieces

    def _emit(self, kind: Kind, text: str) -> None:
        if self._pieces and self._pieces[-1].kind == kind != "call":
            self._pieces[-1].text += text
        elif text:
            self._pieces.append(Piece(kind, text))

    def _parse(self) -> Waiting[None]:
        form, reader, as_text = self._form, self._reader, partial(self._emit, "text")
        if form.thinking == "has begun" or (form.thinking and (yield from reader.take(THINK))):
            yield from reader.skip_space()
            yield from reader.until(THINK_END, partial(self._emit, "thinking"))
            for _ in range(2):
                reader.at += (yield from reader.peek()) == "\n"
        if not form.calls:
            yield from reader.until(None, as_text)
        elif form.calls.is_bare or form.has_format:
            start = reader.at
            marked = yield from reader.take(form.calls.marker)
            if not ((marked or form.calls.is_bare) and (yield from self._calls(form.calls))):
                reader.at = start
            yield from reader.until(None, as_text)
        else:
            yield from self._text_and_calls(form.calls)

    def _text_and_calls(self, form: CallFormat) -> Waiting[None]:
        reader = self._reader
        while (yield from reader.until(form.marker, partial(self._emit, "text"))):
            start = reader.at
            if not (yield from self._calls(form)):
                before = reader.text[: start - len(form.marker)]
                self._emit("text", reader.text[len(before.rstrip()) : start])
                reader.at = start

    def _calls(self, form: CallFormat) -> Waiting[bool]:
        reader = self._reader
        yield from reader.take(*form.first)
        if not (yield from self._call(form)):
            return False
        while True:
            start = reader.at
            if not ((yield from reader.take(*form.between)) and (yield from self._call(form))):
                break
        reader.at = start
        yield from reader.take(*form.last)
        yield from reader.skip_space()
        # What is left of a reply that was cut off among the markers is not its text.
        rest = ""
        while letter := (yield from reader.peek(len(rest))):
            rest += letter
            if not any("".join(marks).lstrip().startswith(rest) for marks in (form.last, form.between)):
                return True
        reader.at += len(rest)
        return True

    def _call(self, form: CallFormat) -> Waiting[bool]:
        """Emits nothing unless it is one. From its name and the start of its arguments on, it is."""
        reader = self._reader
        if not form.name_end:
            return (yield from self._call_object(form))
        words: list[str] = []
        if not (yield from reader.until(form.name_end, words.append)):
            return False
        if (name := "".join(words).partition("[")[0].strip()) not in self._form.names:
            return False
        self._emit("call", name)
        yield from reader.json_value(partial(self._emit, "arguments"))
        return True

    def _call_object(self, form: CallFormat) -> Waiting[bool]:
        reader, name, early, begun = self._reader, None, "{}", False
        separator = "{"
        while (yield from reader.take(separator)):
            separator, key = ",", _string((yield from reader.json_value()))
            if key is None or not (yield from reader.take(":")):
                return begun
            is_arguments = key in ("arguments", "parameters") and not begun
            if is_arguments and name:
                begun = True
                self._emit("call", name)
                yield from reader.json_value(partial(self._emit, "arguments"))
            elif form.is_bare and not begun and key not in ("name", "type"):
                return False
            elif is_arguments:
                early = yield from reader.json_value()
            elif key != "name" or begun:
                yield from reader.json_value()
            elif (name := _string((yield from reader.json_value()))) not in self._form.names:
                return False
        if (yield from reader.take("}")) and name and not begun and not form.is_bare:
            self._emit("call", name)
            self._emit("arguments", early)
            return True
        return begun


def _string(text: str) -> str | None:
    try:
        return str(json.loads(text)) if text.startswith('"') else None
    except ValueError:
        return None
