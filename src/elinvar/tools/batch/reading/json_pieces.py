"""Cuts JSON Lines, an array or indented objects into each row's text."""

import io
import json
import re
from collections.abc import Iterator
from typing import NamedTuple, TextIO

from elinvar.tools.batch.reading import rows
from elinvar.tools.batch.reading.rows import InputError, check_length, raw_lines

_CHUNK = 1 << 16
_STRUCTURE = re.compile(r'\\.|["\[\]{},\n]', re.DOTALL)
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")
_CONTINUATION = re.compile(r'[ \t]|"[^"]*"\s*:')
_LIST_FIRST = re.compile(r'\s*\{\s*"(?!prompt"|messages")\w+"\s*:\s*\[')
_DECODER = json.JSONDecoder()


class Piece(NamedTuple):
    """One row's JSON text, unparsed, and the line that it begins on."""

    line: int
    text: str


def split_json(text: TextIO, head: str) -> Iterator[Piece]:
    """`head` is how the text begins."""
    first, _, rest = head.lstrip().partition("\n")
    if _is_array(first, rest):
        return _split_array(text)
    if _is_indented(first, rest):
        whole = text.read(rows.MAX_ROW + 1)
        if len(whole) > rows.MAX_ROW:
            raise InputError(f"has over {rows.MAX_ROW:,} characters of indented JSON; save it as JSON Lines")
        return split_values(Piece(1, whole), 0, len(whole))
    _refuse_preamble(head)
    return (Piece(number, line.strip()) for number, line in raw_lines(text) if line.strip())


def split_values(whole: Piece, start: int, end: int) -> Iterator[Piece]:
    """Yields the values that follow one another in a part of a text."""
    line = whole.line
    counted = 0
    while (start := _after_separators(whole.text, start)) < end:
        line += whole.text.count("\n", counted, start)
        counted = start
        try:
            _, after = _DECODER.raw_decode(whole.text, start)
        except (ValueError, RecursionError) as error:
            raise InputError(f"is not valid JSON: {error}") from None
        yield Piece(line, whole.text[start:after])
        start = after


def _after_separators(text: str, start: int) -> int:
    match = _BETWEEN_VALUES.match(text, start)
    return match.end() if match else start


def _is_array(first: str, rest: str) -> bool:
    """Whether the file is one array. A first line that is a whole array, with more after it, is a row."""
    is_whole = first.rstrip().endswith("]") and _closes(first, "[", "]")
    return first.startswith("[") and not (is_whole and rest.strip())


def _is_indented(first: str, rest: str) -> bool:
    """Whether the first object goes on in the next line. Otherwise, one that is not closed is a bad row."""
    goes_on = first.rstrip().endswith("[") or _CONTINUATION.match(rest.lstrip("\n")) is not None
    return first.startswith("{") and not _closes(first, "{", "}") and goes_on


def _closes(line: str, opening: str, closing: str) -> bool:
    outside_strings = "".join(re.sub(r"\\.", "", line).split('"')[::2])
    return outside_strings.count(opening) <= outside_strings.count(closing)


def _refuse_preamble(head: str) -> None:
    """A comment above one JSON document would make each of its lines a row."""
    lines = head.split("\n")
    for index, line in enumerate(lines):
        if line.lstrip().startswith(("[", "{", '"')):
            rest = "\n".join(lines[index + 1 :])
            is_wrapper = _LIST_FIRST.match(line) is not None and not rest.strip()
            is_document = is_wrapper or _is_array(line.lstrip(), rest) or _is_indented(line.lstrip(), rest)
            if is_document and any(above.strip() for above in lines[:index]):
                raise InputError(f"has text above the JSON that begins on line {index + 1}; remove it")
            return


def _split_array(text: TextIO) -> Iterator[Piece]:
    """Yields an array's elements. It cuts at commas without parsing, so a bad element spoils no other."""
    held = io.StringIO()
    depth = 0
    in_string = False
    line = 1

    def finished() -> Iterator[Piece]:
        element = held.getvalue().lstrip()
        held.seek(0)
        held.truncate()
        if element:
            yield Piece(line - element.count("\n"), element.rstrip())

    while chunk := text.read(_CHUNK):
        backslashes = len(chunk) - len(chunk.rstrip("\\"))
        if backslashes % 2:
            chunk += text.read(1)  # An escape stays in one chunk.
        start = 0
        for match in _STRUCTURE.finditer(chunk):
            mark = match[0]
            if mark.endswith("\n"):
                line += 1
                in_string = False  # No valid string spans lines.
            elif mark == '"':
                in_string = not in_string
            elif not in_string and len(mark) == 1:
                is_boundary = (depth, mark) in ((0, "["), (1, ","), (1, "]"))
                if mark in "[{":
                    depth += 1
                elif mark in "]}":
                    depth -= 1
                if is_boundary:
                    held.write(chunk[start : match.start()])
                    start = match.end()
                    yield from finished()
        held.write(chunk[start:])
        check_length(held.tell(), line)
    yield from finished()
