"""The first pass over the input, which finds what is wrong with it before a model is loaded."""

import hashlib
from dataclasses import dataclass

from elinvar.errors import SetupError
from elinvar.request.pooling import Task
from elinvar.tools.batch.bodies import RowDefaults, is_raw
from elinvar.tools.batch.reading.rows import Row
from elinvar.tools.batch.reading.source import Source

_IGNORED_BY_RELEASE = frozenset(("system", "json_schema", "regex", "choice", "grammar"))


@dataclass
class Survey:
    task: Task
    """What the rows were read for."""
    rows: int = 0
    digest: str = ""
    raw_prompts: int = 0
    """Rows that are continued, and not answered through the chat template."""
    first_misread: int | None = None
    """The position of the first row with a field that release 0.1.0 ignored."""


def early_survey(source: Source, defaults: RowDefaults, task: Task | None) -> Survey:
    """Before the model's task is known, a file is refused only if it suits none that the flags allow."""
    if task:
        tasks = [task]
    elif source.options.document_column:
        tasks = ["rerank"]
    elif defaults.is_for_generation:
        tasks = ["generate"]
    else:
        tasks = ["embed", "rerank"] if defaults.pooling else ["generate", "embed", "rerank"]
    errors = []
    for each in tasks:
        try:
            return survey_input(source, defaults, each)
        except SetupError as error:
            errors.append(error)
    raise errors[0]


def survey_input(source: Source, defaults: RowDefaults, task: Task = "generate") -> Survey:
    """Raises `SetupError` if no row can be read."""
    source.read_for(task)
    survey = Survey(task)
    digest = hashlib.sha256()
    bad_rows = 0
    first_bad: Row | None = None
    for row in source.rows():
        digest.update(row.canonical + b"\n")
        if row.error:
            bad_rows += 1
            first_bad = first_bad or row
        elif task == "generate" and is_raw(row.fields, defaults):
            survey.raw_prompts += 1
        if survey.first_misread is None and _IGNORED_BY_RELEASE & {*row.fields, *defaults.settings}:
            survey.first_misread = survey.rows
        survey.rows += 1
    if not survey.rows:
        raise SetupError(f"{source.name} has no rows")
    if first_bad and bad_rows == survey.rows:
        cure = "; if it is not JSON, give --format" if "row is not valid JSON" in str(first_bad.error) else ""
        raise SetupError(
            f"{source.name} has no usable row. On line {first_bad.line}, {first_bad.error}{cure}"
        )
    survey.digest = digest.hexdigest()[:16]
    return survey
