"""What every kind of input is read into, and the lines that it is read from."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import TextIO

from elinvar.errors import ElinvarError, RequestError
from elinvar.server.serializing import Json

MAX_ROW = 1 << 26
"""Twice the characters that a request may have. A small gzip file can hold a line that fills the memory."""
UNDECODABLE = "\udcff"
"""Stands for bytes that are not valid in the file's encoding."""
NOT_TEXT = "has bytes that are not text; save the file as UTF-8, or name its encoding with --encoding"


class InputError(ElinvarError):
    """The input as a whole cannot be read. The message goes on from the file's name."""


@dataclass(frozen=True)
class Row:
    line: int
    """Where it begins."""
    fields: Json
    """Under their proper names, such as `prompt`, `system` and `temperature`."""
    canonical: bytes
    """The same for any spelling of the same row. The input's digest covers it."""
    custom_id: object = None
    error: RequestError | None = None
    """Why it cannot become a request."""


def check_length(length: int, line: int) -> None:
    if length > MAX_ROW:
        raise InputError(f"has a row of over {MAX_ROW:,} characters, on line {line}; remove it")


def raw_lines(text: TextIO) -> Iterator[tuple[int, str]]:
    """Yields each line with its number and its ending."""
    for number, line in enumerate(iter(partial(text.readline, MAX_ROW + 1), ""), 1):
        check_length(len(line), number)
        # Files that were joined have a byte-order mark in the middle.
        yield number, line.lstrip("\ufeff")


def text_lines(text: TextIO) -> Iterator[tuple[int, str]]:
    """The same, but a wrong encoding is the whole file's fault."""
    for number, line in raw_lines(text):
        if re.search("[\ud800-\udfff]", line):
            raise InputError(f"line {number} {NOT_TEXT}, such as cp1252 for Excel's plain CSV")
        yield number, line
