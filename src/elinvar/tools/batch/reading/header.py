"""Finds a table's header among its first records, below any title."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from elinvar.tools.batch.options import Reading
from elinvar.tools.batch.reading.columns import is_known, names_a_prompt
from elinvar.tools.batch.reading.vocabulary import PLURALS, VOCABULARIES, simplified

HEAD_RECORDS = 50
"""How many records are searched."""
_DATA = re.compile(r"^[\d.,]+$|[.?!]$")


class Record(NamedTuple):
    line: int
    cells: list[str]
    is_split: bool = True
    """Whether separators made its cells, so that one without quotes may have made too many."""

    @property
    def filled(self) -> list[str]:
        return [cell.strip() for cell in self.cells if cell.strip()]

    def known_names(self, options: Reading) -> int:
        """All names for a prompt count as one, since they are also common words."""
        names = {simplified(cell) for cell in self.filled if is_known(cell, options)}
        prompts = VOCABULARIES[options.task].prompts
        return len(names - prompts) + bool(names & prompts)


def find_header(head: Sequence[Record], options: Reading) -> Record | None:
    """Of the records that name a prompt's column, the first with the most names that we know."""
    candidates = [
        record
        for index, record in enumerate(head)
        if any(names_a_prompt(cell, options) for cell in record.filled)
        and _is_below_titles(record, head[:index], options)
        and not _is_title(record, head[index + 1 :], options)
    ]
    return max(candidates, key=lambda record: record.known_names(options), default=None)


def has_data(record: Record) -> bool:
    """Whether a cell is a number or a sentence, which names seldom are."""
    return any(_DATA.search(cell) for cell in record.filled)


def _is_below_titles(record: Record, above: Sequence[Record], options: Reading) -> bool:
    """Whether the records above can be passed over. Otherwise this is data that has a word such as "text"."""
    titles = [each for each in above if each.filled]
    if not titles or record.known_names(options) > 1:
        return True
    if has_data(record):
        return False
    width = len(record.filled)
    if width == 1:
        return len(titles) == 1 or (not above[-1].filled and not any(map(has_data, titles)))
    return not above[-1].filled or all(len(each.filled) < width for each in titles)


def _is_title(record: Record, below: Sequence[Record], options: Reading) -> bool:
    """Whether this is a word such as "Questions" that stands over the real header."""
    following = next((each for each in below if each.filled), None)
    if following is None or record.filled != [record.cells[0].strip()]:
        return False
    if (len(record.cells) > 1 or not record.is_split) and len(following.filled) > 1:
        return not options.prompt_column
    is_plural = simplified(record.cells[0]) in PLURALS
    return is_plural and any(names_a_prompt(cell, options) for cell in following.filled)
