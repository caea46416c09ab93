"""Reads text that arrives in pieces. Its methods are generators that yield when they need more, so
a parser is written as if it had the whole text, and cannot depend on how that was cut."""

import re
from collections.abc import Callable, Generator
from typing import TypeAlias, TypeVar

from elinvar.text.stops import partial_match

_T = TypeVar("_T")
Waiting: TypeAlias = Generator[None, None, _T]
Sink: TypeAlias = Callable[[str], None]

_ENDS_A_SCALAR = re.compile(r"[\s,\]}]")


class Reader:
    def __init__(self) -> None:
        self.text = ""
        self.at = 0
        self.ended = False

    def peek(self, ahead: int = 0) -> Waiting[str]:
        """Empty at the end."""
        while self.at + ahead >= len(self.text) and not self.ended:
            yield
        return self.text[self.at + ahead : self.at + ahead + 1]

    def skip_space(self) -> Waiting[None]:
        while (yield from self.peek()).isspace():
            self.at += 1

    def take(self, *literals: str) -> Waiting[bool]:
        """Passes over all the literals, with any whitespace before each, or over nothing."""
        start = self.at
        for literal in filter(None, map(str.strip, literals)):
            yield from self.skip_space()
            for letter in literal:
                if (yield from self.peek()) != letter:
                    self.at = start
                    return False
                self.at += 1
        return True

    def until(self, marker: str | None, sink: Sink) -> Waiting[bool]:
        """Gives up the text before the marker, less its last whitespace, or else all the rest."""
        while True:
            rest = self.text[self.at :]
            found = rest.find(marker) if marker else -1
            if marker and found >= 0:
                sink(rest[:found].rstrip())
                self.at += found + len(marker)
                return True
            safe = rest if self.ended or not marker else rest[: partial_match(rest, marker)].rstrip()
            sink(safe)
            self.at += len(safe)
            if self.ended:
                return False
            yield

    def json_value(self, sink: Sink = lambda text: None) -> Waiting[str]:
        """Finds where a value ends by its quotes and brackets alone."""
        yield from self.skip_space()
        start, depth, quoted, escaped = self.at, 0, False, False
        while letter := (yield from self.peek()):
            if not (depth or quoted) and _ENDS_A_SCALAR.match(letter):
                break
            sink(letter)
            self.at += 1
            if quoted:
                quoted, escaped = escaped or letter != '"', not escaped and letter == "\\"
            else:
                quoted, depth = letter == '"', depth + (letter in "[{") - (letter in "]}")
            if not (depth or quoted) and letter in '"]}':
                break
        return self.text[start : self.at]
