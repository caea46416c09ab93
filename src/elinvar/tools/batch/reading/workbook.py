"""The records of an Excel workbook's sheet."""

import itertools
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import IO, Any

import openpyxl
from openpyxl.utils.escape import unescape

from elinvar.tools.batch.options import Reading
from elinvar.tools.batch.reading.columns import listed
from elinvar.tools.batch.reading.header import HEAD_RECORDS, Record, find_header
from elinvar.tools.batch.reading.rows import InputError


def read_sheet(file: IO[bytes], options: Reading, notes: list[str]) -> Iterator[Record]:
    """A formula gives its stored result. `notes` is told the sheet's name, if there are several."""
    # Its warnings are about styles and the like, which would be lost on saving.
    warnings.filterwarnings("ignore", module="openpyxl")
    with _explained(), closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book:
        sheet = _choose_sheet(book.worksheets, options)
        if len(book.worksheets) > 1:
            notes.append(f"sheet {listed([sheet.title])}")
        yield from _records(sheet)


def _choose_sheet(sheets: list[Any], options: Reading) -> Any:
    if options.sheet is not None:
        for sheet in sheets:
            if sheet.title.casefold() == options.sheet.casefold():
                return sheet
        raise InputError(f"has no sheet {options.sheet!r}, only {listed(sheet.title for sheet in sheets)}")
    visible = [sheet for sheet in sheets if sheet.sheet_state == "visible"]
    heads = {sheet: list(itertools.islice(_records(sheet), HEAD_RECORDS)) for sheet in visible}
    filled = [sheet for sheet, head in heads.items() if any(record.filled for record in head)]
    candidates = [sheet for sheet in filled if find_header(heads[sheet], options)] or filled or sheets[:1]
    if len(candidates) > 1:
        raise InputError(f"has the sheets {listed(sheet.title for sheet in candidates)}; choose with --sheet")
    return candidates[0]


def _records(sheet: Any) -> Iterator[Record]:
    sheet.reset_dimensions()  # Some programs store a size that is too small.
    for line, values in enumerate(sheet.iter_rows(values_only=True), 1):
        yield Record(line, [_as_text(value) for value in values], is_split=False)


def _as_text(value: object) -> str:
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        value = int(value)
    text = "" if value is None else unescape(str(value))
    return text.replace("\r\n", "\n").replace("\r", "\n")


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # A damaged file raises whatever its zip or XML parser does.
        raise InputError(
            f"is a zip file, but not a readable .xlsx workbook ({str(error)[:100]!r}); "
            "save it as .xlsx or as CSV UTF-8, or unpack it"
        ) from error
