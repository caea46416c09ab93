"""CSV and TSV: which separator a file has, whether text is a table at all, and its records."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from typing import TextIO

from elinvar.tools.batch.options import Reading
from elinvar.tools.batch.reading.header import HEAD_RECORDS, Record, find_header, has_data
from elinvar.tools.batch.reading.rows import MAX_ROW, InputError, text_lines

_SEPARATORS = "\t,;|"
_ONE_COLUMN = "\udfff"
"""A separator that no text has, so that a table of one column may have commas without quotes."""
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?$', re.MULTILINE | re.IGNORECASE)
_THOUSANDS_COMMA = re.compile(r"(?<=\d),(?=\d{3}\b)")

csv.field_size_limit(MAX_ROW)


def read_records(text: TextIO, head: str, options: Reading) -> Iterator[Record]:
    """`head` is how the text begins."""
    lines: Iterator[str] = (line for _, line in text_lines(text))
    if declared := _SEPARATOR_LINE.match(head):
        next(lines)
        lines = itertools.chain(["\n"], lines)
    separator = declared[1] if declared else _find_separator(head, options)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=separator != " ", strict=True)
    line = 1
    try:
        for cells in reader:
            yield Record(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"has a quote that does not end its cell, in the row on line {line}; put quotes around the "
            "whole cell and double those in it, or for plain lines give --format text"
        ) from error


def is_table(head: str, options: Reading) -> bool:
    """Whether text that may be plain lines has a header, or else regular columns."""
    if _SEPARATOR_LINE.match(head) or _regular_separator(head):
        return True
    for separator in _SEPARATORS:
        records = _records(head, separator)
        if header := find_header(records, options):
            is_first = not any(record.filled for record in records if record.line < header.line)
            below = [record for record in records if record.line > header.line and record.filled]
            fits = len(header.cells) == 1 or all(len(each.cells) == len(header.cells) for each in below)
            is_alone = len(header.cells) == 1 and not is_first and header.filled[0].lower() != "prompt"
            if header.known_names(options) > 1 and is_first:
                return True
            if below and fits and not is_alone and not has_data(header):
                return True
    return False


def _find_separator(head: str, options: Reading) -> str:
    """The one with which the best header appears. Without a header, the one that gives regular columns."""
    usual = "\t" if options.format == "tsv" else ","
    if not options.header:
        if options.task == "rerank":
            return _regular_separator(head) or ("\t" if "\t" in head else usual)
        return _regular_separator(head) or (usual if options.prompt_column else _ONE_COLUMN)
    headers = {each: header for each in _SEPARATORS if (header := find_header(_records(head, each), options))}
    if not headers:
        return _regular_separator(head) or usual
    separator = max(headers, key=lambda each: (headers[each].known_names(options), len(headers[each].cells)))
    header = headers[separator]
    if len(header.cells) > 1:
        return separator
    below = "\n".join(head.split("\n")[header.line :])
    if not options.prompt_column and (regular := _regular_separator(below)):
        raise InputError(
            f"has one name on line {header.line}, but the lines below seem to have columns, separated by "
            f"{regular!r}; name the prompts' column with --prompt-column"
        )
    return _ONE_COLUMN


def _regular_separator(head: str) -> str | None:
    """One that cuts most records into equally many cells. In prose, a space follows a comma."""
    prose_free = _THOUSANDS_COMMA.sub("", re.sub(r"[,;|] |(?m:^\t+)", " ", head))
    for separator in _SEPARATORS:
        widths = [len(record.cells) for record in _records(prose_free, separator) if record.filled]
        for width, count in Counter(widths).most_common(1):
            if width > 1 and count > 1 and 2 * count > len(widths):
                return separator
    return None


def _records(head: str, separator: str) -> list[Record]:
    """The first records, read leniently, since `head` may end anywhere."""
    reader = csv.reader(io.StringIO(head), delimiter=separator, skipinitialspace=True)
    records = []
    line = 1
    for cells in itertools.islice(reader, HEAD_RECORDS):
        records.append(Record(line, cells))
        line = reader.line_num + 1
    return records
