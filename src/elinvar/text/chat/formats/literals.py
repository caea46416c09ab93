"""Turns arguments that are written much like JSON, as Python's and Gemma's are, into JSON as they arrive.

Keys need no quotes, and `=` may follow them. Plain JSON is understood too.
"""

import re

from elinvar.text.chat.formats.base import Emit, as_json, stream_string
from elinvar.text.chat.grammars.unquoted import PYTHON_CONSTANTS
from elinvar.text.chat.reader import Reader, Waiting

KEY_LETTERS = re.compile(r"[^:=,{}()\[\]]*")
_WORD_LETTERS = re.compile(r"[^,{}()\[\]]*")
_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}


class LiteralParser:
    """Parses one call's arguments. If they are cut off or malformed, their JSON stays open."""

    def __init__(self, reader: Reader, emit: Emit, raw_quote: str | None = None) -> None:
        """A string between two of `raw_quote` has no escapes."""
        self._reader = reader
        self._emit = emit
        self._raw_quote = raw_quote

    def parse(self, closer: str) -> Waiting[None]:
        """Parses the members that follow an opening bracket, and the `closer` after them."""
        reader = self._reader
        self._write("{")
        open_brackets = [(closer, "}")]  # Each one's closer, and that of its JSON.
        is_first = True
        while open_brackets:
            reader.release()
            closer, json_closer = open_brackets[-1]
            has_comma = yield from reader.take(",")
            if (yield from reader.take(closer)):
                self._write(json_closer)
                open_brackets.pop()
                is_first = False
                continue
            if not is_first and not has_comma:
                return
            self._write("" if is_first else ", ")
            if json_closer == "}" and not (yield from self._key()):
                return
            yield from reader.skip_space()
            is_first = (yield from reader.peek()) in _CLOSERS
            if is_first:
                bracket = reader.advance()
                open_brackets.append((_CLOSERS[bracket], "}" if bracket == "{" else "]"))
                self._write("{" if bracket == "{" else "[")
            elif not (yield from self._scalar()):
                return

    def _write(self, text: str) -> None:
        self._emit("arguments", text)

    def _key(self) -> Waiting[bool]:
        reader = self._reader
        start = reader.mark()
        is_whole = yield from self._string()
        if is_whole is None:
            key = (yield from reader.run_of(KEY_LETTERS)).strip()
            if (yield from reader.peek()) not in (":", "=", ""):
                reader.rewind(start)
                return False
            self._write(as_json(key) if key else "")
        if not (yield from reader.take(":")) and not (yield from reader.take("=")):
            return False
        self._write(": ")
        return True

    def _scalar(self) -> Waiting[bool]:
        is_whole = yield from self._string()
        if is_whole is not None:
            return is_whole
        word = (yield from self._reader.run_of(_WORD_LETTERS)).strip()
        word = PYTHON_CONSTANTS.get(word, word)
        self._write(word if not word or _SCALAR.fullmatch(word) else as_json(word))
        return bool(word)

    def _string(self) -> Waiting[bool | None]:
        """Whether the string that comes next has its end, or None if no string does."""
        reader = self._reader
        if self._raw_quote and (yield from reader.take(self._raw_quote)):
            return (yield from stream_string(reader, [self._raw_quote], self._emit))
        for quote in "\"'":
            if (yield from reader.take(quote)):
                return (yield from self._escaped_string(quote))
        return None

    def _escaped_string(self, quote: str) -> Waiting[bool]:
        reader = self._reader
        self._write('"')
        while found := (yield from reader.verbatim_until([quote, "\\"], self._write_inside)):
            if found == "\\":
                yield from self._escape()
                continue
            # Some templates escape nothing, so a quote ends a string only where a string can end.
            after_quote = reader.mark()
            yield from reader.skip_space()
            following = yield from reader.peek()
            reader.rewind(after_quote)
            if following in ",:=)]}":
                self._write('"')
                return True
            self._write_inside(quote)
        return False

    def _escape(self) -> Waiting[None]:
        reader = self._reader
        letter = reader.advance(len((yield from reader.peek())))
        digits = ""
        while len(digits) < _HEX_DIGITS.get(letter, 0) and re.match(
            "[0-9A-Fa-f]", (yield from reader.peek())
        ):
            digits += reader.advance()
        if len(digits) == _HEX_DIGITS.get(letter) and (code := int(digits, 16)) <= 0x10FFFF:
            self._write(f"\\u{code:04x}" if code <= 0xFFFF else chr(code))
        elif letter and letter in '"\\/bfnrt':
            self._write("\\" + letter)
        else:
            self._write_inside("'" if letter == "'" else f"\\{letter}{digits}")

    def _write_inside(self, text: str) -> None:
        self._write(as_json(text)[1:-1])
