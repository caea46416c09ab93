"""Reads text that arrives in pieces.

The methods are generators that yield when they need more text. A parser is therefore written as if it
had the whole text, and cannot depend on how that was cut.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeAlias, TypeVar

from elinvar.text.stops import partial_match

_T = TypeVar("_T")
Waiting: TypeAlias = Generator[None, None, _T]
"""A generator that yields while it waits for text, and returns its result."""
Sink: TypeAlias = Callable[[str], None]

_ENDS_A_SCALAR = re.compile(r"[\s,\]}]")


class Reader:
    def __init__(self) -> None:
        self.text = ""
        self.at = 0
        """The position of the next character. A parser may set it back."""
        self.ended = False
        """No more text will come."""

    def peek(self, ahead: int = 0) -> Waiting[str]:
        """A coming character, or "" past the end."""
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
        """Passes over the marker, and returns whether there was one.

        `sink` gets the text before it, without its trailing whitespace, or else all the rest.
        """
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
        """Passes over one value, found by its quotes and brackets alone, and returns its text."""
        yield from self.skip_space()
        start = self.at
        depth = 0
        quoted = escaped = False
        while letter := (yield from self.peek()):
            if not (depth or quoted) and _ENDS_A_SCALAR.match(letter):
                break
            sink(letter)
            self.at += 1
            if escaped:
                escaped = False
            elif letter == '"':
                quoted = not quoted
            elif quoted:
                escaped = letter == "\\"
            elif letter in "[{":
                depth += 1
            elif letter in "]}":
                depth -= 1
            if not (depth or quoted) and letter in '"]}':
                break
        return self.text[start : self.at]
