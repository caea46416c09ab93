"""Reads text that arrives in pieces.

The methods are generators that yield when they need more text. A parser is therefore written as if it
had the whole text, and cannot depend on how that was cut. The reader keeps only the text that a parser
may still go back to.
"""

import re
from collections import deque
from collections.abc import Callable, Generator, Sequence
from typing import TypeAlias, TypeVar

_T = TypeVar("_T")
Waiting: TypeAlias = Generator[None, None, _T]
"""A generator that yields while it waits for text, and returns its result."""
Sink: TypeAlias = Callable[[str], None]

# Passing over a chunk's start copies its rest, so chunks are short.
_CHUNK = 1024
_SPACE = re.compile(r"\s*")
_SCALAR_END = re.compile(r'[\s,\]}"\[{]')
_STRING_MARK = re.compile(r'["\\]')
_BRACKET_OR_QUOTE = re.compile(r'["\[\]{}]')


class Reader:
    def __init__(self) -> None:
        self._ahead: deque[str] = deque()
        self._behind: list[str] = []
        """What has been passed over since `release`."""
        self._ended = False

    def push(self, text: str, is_last: bool) -> None:
        self._ahead.extend(_chunks(text))
        self._ended = is_last

    def mark(self) -> int:
        """The present position, for `rewind`. It holds until the next `release`."""
        return len(self._behind)

    def since(self, mark: int) -> str:
        return "".join(self._behind[mark:])

    def rewind(self, mark: int) -> None:
        self._ahead.extendleft(reversed(_chunks(self.since(mark))))
        del self._behind[mark:]

    def release(self) -> str:
        """Forgets the text that has been passed over, and returns it."""
        text = self.since(0)
        self._behind.clear()
        return text

    def peek(self) -> Waiting[str]:
        """The next character, or "" at the end."""
        return (yield from self._next_chunk())[:1]

    def advance(self, count: int = 1) -> str:
        """Passes over characters that have been peeked at, and returns them."""
        if not count:
            return ""
        chunk = self._ahead.popleft()
        if count < len(chunk):
            self._ahead.appendleft(chunk[count:])
        self._behind.append(chunk[:count])
        return self._behind[-1]

    def run_of(self, letters: re.Pattern[str]) -> Waiting[str]:
        """Passes over the characters of a class, given as `[...]*`, and returns them."""
        start = self.mark()
        while (found := letters.match((yield from self._next_chunk()))) and found.end():
            self.advance(found.end())
        return self.since(start)

    def skip_space(self) -> Waiting[None]:
        yield from self.run_of(_SPACE)

    def take(self, *literals: str) -> Waiting[bool]:
        """Passes over all the literals, with any whitespace before each, or over nothing."""
        start = self.mark()
        for literal in filter(None, map(str.strip, literals)):
            yield from self.skip_space()
            if not (yield from self.take_exactly(literal)):
                self.rewind(start)
                return False
        return True

    def take_exactly(self, literal: str) -> Waiting[bool]:
        """Passes over the literal if it comes next, or over nothing."""
        start = self.mark()
        while literal:
            common = (yield from self._next_chunk())[: len(literal)]
            if not common or not literal.startswith(common):
                self.rewind(start)
                return False
            literal = literal.removeprefix(self.advance(len(common)))
        return True

    def sees(self, *literals: str) -> Waiting[bool]:
        """Whether `take` would pass over the literals."""
        start = self.mark()
        found = yield from self.take(*literals)
        self.rewind(start)
        return found

    def ends_within(self, *endings: str) -> Waiting[bool]:
        """Passes over the rest of the text if one of `endings` begins with it, or over nothing."""
        start = self.mark()
        while (yield from self.peek()):
            self.advance()
            if not any(ending.startswith(self.since(start)) for ending in endings):
                self.rewind(start)
                return False
        return True

    def verbatim_until(self, ends: Sequence[str], sink: Sink) -> Waiting[str]:
        """Passes over the first of `ends` to occur, and returns it, or "" if none does.

        `sink` gets all the text before it, which is released.
        """
        self.release()
        initials = re.compile("|".join(re.escape(end[0]) for end in ends))
        while chunk := (yield from self._next_chunk()):
            found = initials.search(chunk)
            if found and found.start() == 0:
                for end in ends:
                    if (yield from self.take_exactly(end)):
                        return end
            self.advance(max(1, found.start()) if found else len(chunk))
            sink(self.release())
        return ""

    def until(self, marker: str, sink: Sink) -> Waiting[bool]:
        """Passes over the marker, and returns whether there was one.

        `sink` gets the text before it, without its trailing whitespace, or else all the rest. Only
        that whitespace and the marker are not released.
        """
        self.release()
        while chunk := (yield from self._next_chunk()):
            start = chunk.find(marker)
            if start < 0:
                start = chunk.find(marker[0], max(0, len(chunk) - len(marker) + 1))
            if start == 0 and (yield from self.take(marker)):
                return True
            plain = chunk if start < 0 else chunk[: max(1, start)]
            if words := self.advance(len(plain.rstrip())):
                sink(self.release())
            self.advance(len(plain) - len(words))
        sink(self.release())
        return False

    def rest(self, sink: Sink) -> Waiting[None]:
        """Gives `sink` all the text that is left, and releases it."""
        self.release()
        while chunk := (yield from self._next_chunk()):
            self.advance(len(chunk))
            sink(self.release())

    def json_value(self) -> Waiting[str]:
        """Passes over one value, found by its quotes and brackets alone, and returns its text."""
        yield from self.skip_space()
        start = self.mark()
        yield from self._pass_json_value(lambda: None)
        return self.since(start)

    def stream_json_value(self, sink: Sink) -> Waiting[None]:
        """Like `json_value`, but gives `sink` the text as it arrives, and releases it."""
        yield from self.skip_space()
        self.release()
        yield from self._pass_json_value(lambda: sink(self.release()))

    def _pass_json_value(self, on_advance: Callable[[], None]) -> Waiting[None]:
        scanner = _JsonScanner()
        while not scanner.is_done and (chunk := (yield from self._next_chunk())):
            self.advance(scanner.scan(chunk))
            on_advance()

    def _next_chunk(self) -> Waiting[str]:
        """Some of the coming text, or "" at the end."""
        while not self._ahead and not self._ended:
            yield
        return self._ahead[0] if self._ahead else ""


class _JsonScanner:
    """Finds the end of one JSON value, valid or not."""

    def __init__(self) -> None:
        self.is_done = False
        self._depth = 0
        self._quoted = False
        self._escaped = False

    def scan(self, text: str) -> int:
        """How many characters of the next text belong to the value."""
        at = 0
        while at < len(text) and not self.is_done:
            if self._escaped:
                self._escaped = False
                at += 1
            elif found := self._marks().search(text, at):
                at = found.end() if self._take(found[0]) else found.start()
            else:
                at = len(text)
        return at

    def _marks(self) -> re.Pattern[str]:
        if self._quoted:
            return _STRING_MARK
        return _BRACKET_OR_QUOTE if self._depth else _SCALAR_END

    def _take(self, mark: str) -> bool:
        """Follows a mark, and returns whether it is part of the value."""
        is_part = True
        if mark == "\\":
            self._escaped = True
        elif mark == '"':
            self._quoted = not self._quoted
        elif mark in "[{":
            self._depth += 1
        elif self._depth:
            self._depth -= 1
        else:
            is_part = False
        self.is_done = not self._depth and not self._quoted
        return is_part


def _chunks(text: str) -> list[str]:
    return [text[start : start + _CHUNK] for start in range(0, len(text), _CHUNK)]
