"""Opens the input, tells which kind of file it is, and reads it with that kind's reader."""

import codecs
import gzip
import io
import json
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO, TextIO

from elinvar.errors import SetupError
from elinvar.request.pooling import Task
from elinvar.tools.batch.options import InputOptions, Reading
from elinvar.tools.batch.reading.delimited import is_table, read_records
from elinvar.tools.batch.reading.json_rows import begins_structure, is_json, json_rows
from elinvar.tools.batch.reading.rows import UNDECODABLE, InputError, Row, text_lines
from elinvar.tools.batch.reading.tables import table_rows

STANDARD_STREAM = Path("-")
_HEAD = 1 << 16
"""The characters that tell what a file is."""
_BY_SUFFIX = {".json": "json", ".jsonl": "json", ".ndjson": "json", ".csv": "csv", ".tsv": "csv"}
_OTHER_FILES = {
    b"\xd0\xcf\x11\xe0": "an old or encrypted Office file",
    b"PAR1": "a Parquet file",
    b"%PDF": "a PDF file",
    b"{\\rtf": "an RTF file",
    b"SQLite format": "a database",
}


class Source:
    """A seekable input, whose rows can be read again and again."""

    def __init__(self, file: IO[bytes], path: Path, options: InputOptions) -> None:
        self.name = "standard input" if path == STANDARD_STREAM else str(path)
        self.notes: list[str] = []
        """What the last reading made of a table."""
        self.options = Reading(**vars(options), task="generate")
        self._file = file
        self._suffix = Path(path.name.lower().removesuffix(".gz")).suffix

    def read_for(self, task: Task) -> None:
        """From now on, reads the rows as a model with this task needs them."""
        self.options = replace(self.options, task=task)

    def rows(self) -> Iterator[Row]:
        """Raises `SetupError` if the file as a whole cannot be read."""
        self.notes = []
        try:
            yield from self._read_bytes()
        except InputError as error:
            raise SetupError(f"{self.name} {error}") from None
        except (OSError, EOFError, UnicodeError, zlib.error) as error:
            raise SetupError(f"{self.name} cannot be read: {error}") from error

    def _read_bytes(self) -> Iterator[Row]:
        data = self._file
        if _start_of(data).startswith(b"\x1f\x8b"):
            data = gzip.GzipFile(fileobj=data)  # type: ignore[assignment]
        start = _start_of(data)
        for signature, kind in _OTHER_FILES.items():
            if start.startswith(signature):
                raise InputError(f"is {kind}; save it as CSV UTF-8, .xlsx, JSON Lines or plain text")
        if start.startswith(b"PK\x03\x04"):
            from elinvar.tools.batch.reading.workbook import read_sheet

            yield from table_rows(read_sheet(data, self.options, self.notes), self.options, self.notes)
            return
        text = io.TextIOWrapper(data, self.options.encoding or json.detect_encoding(start), "elinvar.mark")
        try:
            yield from self._read_text(text)
        finally:
            if not data.closed:
                text.detach()

    def _read_text(self, text: TextIO) -> Iterator[Row]:
        head = text.read(_HEAD).lstrip("\ufeff")
        text.seek(0)
        if text.read(1) != "\ufeff":  # It is still there after --encoding utf-8.
            text.seek(0)
        match self.options.format or self._format_of(head):
            case "json" | "jsonl":
                return json_rows(text, head, self.options)
            case "csv" | "tsv":
                return table_rows(read_records(text, head, self.options), self.options, self.notes)
        if self.options.task == "rerank":
            raise InputError(
                "is plain lines, but a reranker needs a query and a document in each row; give a table with "
                "those two columns, or JSON with those keys"
            )
        return _text_rows(text)

    def _format_of(self, head: str) -> str:
        if head.lstrip().startswith("```"):
            raise InputError("begins with a Markdown code fence; remove both fences")
        if begins_structure(head):
            return "json"
        if self._suffix in _BY_SUFFIX:
            return _BY_SUFFIX[self._suffix]
        options = self.options
        if is_json(head) and not _is_quoted_table(head, options):
            return "json"
        names_columns = options.prompt_column or options.document_column or options.id_column
        if names_columns or not options.header or is_table(head, options):
            return "csv"
        if self._suffix in (".yaml", ".yml", ".toml", ".xml", ".html"):
            raise InputError("is of a kind that is not read; save it as JSON or CSV, or give --format text")
        return "text"


@contextmanager
def open_source(path: Path, options: InputOptions) -> Iterator[Source]:
    """The input is read twice, so a pipe is copied to a temporary file."""
    try:
        file = path.open("rb") if path != STANDARD_STREAM else open(0, "rb", closefd=False)  # noqa: SIM115
    except OSError as error:
        raise SetupError(f"{path} cannot be read: {error.strerror}") from error
    with file:
        if file.isatty():
            print("Type a prompt a line, then Ctrl-D.", file=sys.stderr)
        elif file.seekable() and file.tell() == 0:
            yield Source(file, path, options)
            return
        with tempfile.TemporaryFile() as spool:
            shutil.copyfileobj(file.raw, spool)
            yield Source(spool, path, options)


def _start_of(data: IO[bytes]) -> bytes:
    data.seek(0)
    start = data.read(16)
    data.seek(0)
    return start


def _is_quoted_table(head: str, options: Reading) -> bool:
    """The lines of one quoted column are also JSON strings."""
    return not any(map(begins_structure, head.split("\n"))) and is_table(head, options)


def _text_rows(text: TextIO) -> Iterator[Row]:
    for number, line in text_lines(text):
        if prompt := line.strip():
            yield Row(number, {"prompt": prompt}, json.dumps(prompt).encode())


def _mark(error: UnicodeError) -> tuple[str, int]:
    """Replaces undecodable bytes, so that a message can name their line."""
    assert isinstance(error, UnicodeDecodeError)
    return UNDECODABLE, error.end


codecs.register_error("elinvar.mark", _mark)
