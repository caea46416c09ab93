"""Reads JSON Lines or a JSON array, a row at a time, as editors and exporters write them."""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import IO, TextIO

from elinvar.errors import SetupError

_CHUNK = 1 << 16
_HEAD = 1 << 16
"""The characters that tell an array from JSON Lines."""
_MAX_ROW = 1 << 26
"""Twice the characters that a request may have. A small gzip file can hold a line that fills the memory."""
_STRUCTURE = re.compile(r'\\.|["\[\]{},\n]', re.DOTALL)


@dataclass(frozen=True)
class Row:
    """One row's JSON text, unparsed, and the line that it begins on."""

    line: int
    text: str
    """Bytes that are not valid in the file's encoding have become lone surrogates."""

    def canonical(self) -> bytes:
        """Bytes that are the same for any spelling of the same JSON."""
        try:
            return json.dumps(json.loads(self.text), sort_keys=True).encode()
        except (ValueError, RecursionError):
            return self.text.encode(errors="backslashreplace")


def read_rows(file: IO[bytes]) -> Iterator[Row]:
    """Yields the rows of a seekable file from its start. The file stays open."""
    file.seek(0)
    zipped = file.read(2) == b"\x1f\x8b"
    file.seek(0)
    data: IO[bytes] = gzip.GzipFile(fileobj=file) if zipped else file  # type: ignore[assignment]
    try:
        encoding = json.detect_encoding(data.read(4))
        data.seek(0)
        text = io.TextIOWrapper(data, encoding, errors="elinvar.mark")
        try:
            yield from _split_array(text) if _is_array(text) else _split_lines(text)
        finally:
            text.detach()
    except (OSError, EOFError, zlib.error) as error:
        raise SetupError(f"the input cannot be read: {error}") from error


def _mark(error: UnicodeError) -> tuple[str, int]:
    """Replaces undecodable bytes with a lone surrogate, so that only their row fails."""
    assert isinstance(error, UnicodeDecodeError)
    return "\udcff", error.end


codecs.register_error("elinvar.mark", _mark)


def _is_array(text: TextIO) -> bool:
    """Whether the file is one array. A first line that is a whole array, with more after it, is a bad row."""
    first, _, rest = text.read(_HEAD).lstrip().partition("\n")
    text.seek(0)
    is_whole = first.rstrip().endswith("]") and _closes_its_brackets(first)
    return first.startswith("[") and not (is_whole and rest.strip())


def _closes_its_brackets(line: str) -> bool:
    outside_strings = "".join(re.sub(r"\\.", "", line).split('"')[::2])
    return outside_strings.count("[") <= outside_strings.count("]")


def _check_length(length: int, line: int) -> None:
    if length > _MAX_ROW:
        raise SetupError(f"the input has a row of over {_MAX_ROW:,} characters, on line {line}; remove it")


def _split_lines(text: TextIO) -> Iterator[Row]:
    for number, line in enumerate(iter(partial(text.readline, _MAX_ROW + 1), ""), 1):
        _check_length(len(line), number)
        # Files that were joined have a byte-order mark in the middle.
        if stripped := line.lstrip("\ufeff").strip():
            yield Row(number, stripped)


def _split_array(text: TextIO) -> Iterator[Row]:
    """Yields an array's elements. It cuts at commas without parsing, so a bad element spoils no other."""
    held = io.StringIO()
    depth = 0
    in_string = False
    line = 1

    def finished() -> Iterator[Row]:
        element = held.getvalue().lstrip()
        held.seek(0)
        held.truncate()
        if element:
            yield Row(line - element.count("\n"), element.rstrip())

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
        _check_length(held.tell(), line)
    yield from finished()
