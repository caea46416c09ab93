"""Reads JSON Lines or a JSON array, a row at a time, as editors and exporters write them."""

import codecs
import gzip
import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, TextIO

from elinvar.errors import SetupError

_CHUNK = 1 << 16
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
    except (OSError, EOFError) as error:
        raise SetupError(f"the input cannot be read: {error}") from error


def _mark(error: UnicodeError) -> tuple[str, int]:
    """Replaces undecodable bytes with a lone surrogate, so that only their row fails."""
    assert isinstance(error, UnicodeDecodeError)
    return "\udcff", error.end


codecs.register_error("elinvar.mark", _mark)


def _is_array(text: TextIO) -> bool:
    """Whether the file is one array. A first line that is a whole array, with more after it, is a bad row."""
    first, _, rest = text.read(_CHUNK).lstrip().partition("\n")
    text.seek(0)
    return first.startswith("[") and not (first.rstrip().endswith("]") and rest.strip())


def _split_lines(text: TextIO) -> Iterator[Row]:
    for number, line in enumerate(text, 1):
        # Files that were joined have a byte-order mark in the middle.
        if stripped := line.lstrip("\ufeff").strip():
            yield Row(number, stripped)


def _split_array(text: TextIO) -> Iterator[Row]:
    """Yields an array's elements. It cuts at commas without parsing, so a bad element spoils no other."""
    pieces: list[str] = []
    depth = 0
    in_string = False
    line = 1

    def finished() -> Iterator[Row]:
        element = "".join(pieces).lstrip()
        pieces.clear()
        if element:
            yield Row(line - element.count("\n"), element.rstrip())

    while chunk := text.read(_CHUNK):
        while chunk.endswith("\\") and (more := text.read(1)):
            chunk += more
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
                    pieces.append(chunk[start : match.start()])
                    start = match.end()
                    yield from finished()
        pieces.append(chunk[start:])
    yield from finished()
