"""How `batch` reads its input, and what it asks of an embedder or a reranker. The fields are flags."""

import io
from dataclasses import dataclass
from typing import Literal

from elinvar.errors import SetupError
from elinvar.request.pooling import Task


@dataclass(frozen=True, kw_only=True)
class InputOptions:
    format: Literal["json", "jsonl", "csv", "tsv", "text"] | None = None
    """What the input is; text has a prompt a line. By default its name and its first lines tell."""
    prompt_column: list[str] | None = None
    """The column or key that has the prompt, text or query. If it is repeated, a blank line joins them."""
    document_column: list[str] | None = None
    """The same for a reranker's document."""
    id_column: str | None = None
    """The column or key that becomes each result's custom_id."""
    header: bool = True
    """Whether a table names its columns. If not, they are called 1, 2 and so on."""
    sheet: str | None = None
    """Which sheet of an .xlsx file to read."""
    encoding: str | None = None
    """For a file that is not in Unicode, such as cp1252."""

    def __post_init__(self) -> None:
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding or "utf-8")
        except LookupError:
            raise SetupError(f"--encoding must be one such as cp1252, not {self.encoding!r}") from None


@dataclass(frozen=True, kw_only=True)
class Reading(InputOptions):
    """The flags, and what the model is for, which decides what a row needs."""

    task: Task
    has_adapters: bool = False
    """If so, a column named model chooses among them."""


@dataclass(frozen=True, kw_only=True)
class PoolingFlags:
    """Each is the request field of its name, for the rows that lack it."""

    truncate: bool | None = None
    """Keep the start of a text or pair that is too long. By default its row is an error."""
    dimensions: int | None = None
    """Keep only so many of each vector's first dimensions."""
    prompt_name: str | None = None
    """Put this one of the model's prompts, such as query, before each text."""

    def given(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if value is not None}
