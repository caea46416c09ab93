"""Turns a table's records into rows, whether they come from CSV or from a workbook."""

import itertools
import json
from collections.abc import Iterator, Sequence

from elinvar.errors import RequestError
from elinvar.server.serializing import Json
from elinvar.tools.batch.options import Reading
from elinvar.tools.batch.reading.cells import read_cell
from elinvar.tools.batch.reading.columns import Columns, find_columns, id_name, listed
from elinvar.tools.batch.reading.header import HEAD_RECORDS, Record, find_header
from elinvar.tools.batch.reading.rows import InputError, Row
from elinvar.tools.batch.reading.vocabulary import VOCABULARIES, simplified

_TEXTS = ("prompt", "document")
_PLURAL_NOUNS = {"generate": "prompts", "embed": "texts", "rerank": "queries"}


def table_rows(records: Iterator[Record], options: Reading, notes: list[str]) -> Iterator[Row]:
    """`notes` is told how the columns are understood."""
    head = list(itertools.islice(records, HEAD_RECORDS))
    if not any(record.filled for record in head):
        return
    header = _named_header(head, options) if options.header else _numbered_header(head, options)
    names = [cell.strip() for cell in header.cells]
    columns = _checked_columns(names, options)
    id_column = id_name(names, options)
    if options.id_column and id_column is None:
        raise InputError(f"has no column {options.id_column!r} for --id-column, only {listed(names)}")
    notes.extend(_described(header, columns, options))
    for record in itertools.chain(head, records):
        # Files that were joined repeat the header.
        is_repeat = options.header and len(header.filled) > 1 and record.filled == header.filled
        if record.line > header.line and record.filled and not is_repeat:
            yield _row(record, names, columns, id_column, options)


def _named_header(head: Sequence[Record], options: Reading) -> Record:
    if header := find_header(head, options):
        return header
    widest = max(head, key=lambda record: len(record.filled))
    wanted = listed(options.prompt_column) if options.prompt_column else VOCABULARIES[options.task].examples
    raise InputError(
        f"has no column named {wanted}; line {widest.line} has {listed(widest.filled)}. Name the prompts' "
        "column with --prompt-column. Without a header, give --no-header, or for plain lines --format text"
    )


def _numbered_header(head: Sequence[Record], options: Reading) -> Record:
    width = max(len(record.cells) for record in head)
    names = [str(number) for number in range(1, width + 1)]
    if options.task == "rerank" and not (options.prompt_column and options.document_column):
        if options.prompt_column or options.document_column or width != 2:
            raise InputError(
                f"has {width} columns; give the numbers of the queries' and the documents' with "
                "--prompt-column and --document-column"
            )
        names = ["query", "document"]
    elif not options.prompt_column:
        if any(cell.strip() for record in head for cell in record.cells[1:]):
            raise InputError(f"has {width} columns; give the number of the prompts' with --prompt-column")
        names[0] = "prompt"
    return Record(0, names)


def _checked_columns(names: list[str], options: Reading) -> Columns:
    try:
        columns = find_columns(names, options)
    except RequestError as error:
        raise InputError(error.problem if error.field == "row" else f"lacks a column: {error}") from None
    for name in (*columns.prompt, *columns.document, *columns.fields):
        if sum(simplified(other) == simplified(name) for other in names) > 1:
            raise InputError(f"has two columns named {listed([name])}; rename one")
    return columns


def _described(header: Record, columns: Columns, options: Reading) -> Iterator[str]:
    if header.line > 1:
        yield f"header on line {header.line}"
    if header.line and columns.prompt:
        yield f"{_PLURAL_NOUNS[options.task]} in {listed(columns.prompt)}"
    if header.line and columns.document:
        yield f"documents in {listed(columns.document)}"
    if columns.fields:
        yield f"request fields in {listed(columns.fields)}"
    if columns.unused:
        yield f"not used: {listed(columns.unused)}"


def _row(record: Record, names: list[str], columns: Columns, id_column: str | None, options: Reading) -> Row:
    cells = {name: cell for name, cell in zip(names, map(_trimmed, record.cells), strict=False) if cell}
    custom_id = None if id_column is None else cells.get(id_column)
    fields = columns.rename(cells)
    try:
        if record.is_split and any(cell.strip() for cell in record.cells[len(names) :]):
            raise RequestError(
                "row",
                f"has {len(record.cells)} cells, but the header has {len(names)}; "
                "put quotes around a cell that holds the separator",
            )
        if not fields.get("prompt", "").strip() and "messages" not in fields:
            raise RequestError(VOCABULARIES[options.task].noun, "is empty")
        if columns.document and not fields.get("document", "").strip():
            raise RequestError("document", "is empty")
        fields |= {name: read_cell(name, cell) for name, cell in fields.items() if name not in _TEXTS}
    except RequestError as error:
        return Row(record.line, {}, json.dumps(record.cells).encode(), custom_id, error)
    return Row(record.line, fields, _canonical(fields, custom_id), custom_id)


def _trimmed(cell: str) -> str:
    """Spaces around a line cannot be seen in a spreadsheet. In several lines they may be indentation."""
    return cell if "\n" in cell else cell.strip()


def _canonical(fields: Json, custom_id: str | None) -> bytes:
    """That of the same row in JSON."""
    return json.dumps(fields if custom_id is None else fields | {"id": custom_id}, sort_keys=True).encode()
