"""Answers kept in a file, to hold another machine or release to them. docs/formats.md gives the format."""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import msgspec

from elinvar.errors import SetupError
from elinvar.tools.audit.answers import Answer, difference
from elinvar.tools.audit.findings import Finding, failed, passed
from elinvar.tools.audit.probe import Probe, Request, Route, story
from elinvar.tools.audit.sameness import compared
from elinvar.tools.openai_client import ServerError

FORMAT_VERSION = 1
_MOST_BYTES = 1 << 24


class _Entry(msgspec.Struct):
    path: Route
    body: dict[str, Any]
    text: str
    finish_reasons: list[str]
    tokens: list[str]
    logprobs: list[float | None]


class _Versioned(msgspec.Struct):
    elinvar_audit: int


class Record(_Versioned):
    model: str | None
    answers: Annotated[list[_Entry], msgspec.Meta(min_length=1, max_length=1000)]


def check_writable(path: Path) -> None:
    """Raises unless a new record can be written here. It is called before any request is sent."""
    if path.exists():
        raise SetupError(f"{path} exists already; a record is never overwritten")
    if not path.parent.is_dir():
        raise SetupError(f"{path} cannot be written: there is no folder {path.parent}")


async def save_record(probe: Probe, path: Path) -> None:
    """Records six greedy and six seeded answers."""
    entries = []
    for number in range(12):
        sampling = {"temperature": 1, "seed": number} if number % 2 else {}
        request = probe.request(story(number), **sampling)
        answer = (await probe.ask(request)).answer
        body = {name: value for name, value in request.body.items() if name != "model"}
        entries.append(
            _Entry(request.path, body, answer.text, answer.finish_reasons, answer.tokens, answer.logprobs)
        )
    data = msgspec.json.format(msgspec.json.encode(Record(FORMAT_VERSION, probe.client.model, entries)))
    try:
        with ExitStack() as on_failure:
            with path.open("xb") as file:
                on_failure.callback(path.unlink)  # Part of a record would stand in the way of the next try.
                file.write(data + b"\n")
            on_failure.pop_all()
    except OSError as error:
        raise SetupError(f"{path} cannot be written: {error.strerror}") from error


def read_record(path: Path) -> Record:
    try:
        with path.open("rb") as file:
            data = file.read(_MOST_BYTES)
    except OSError as error:
        raise SetupError(f"{path} cannot be read: {error.strerror}") from error
    try:
        # A shell's redirection or an editor on Windows may have encoded it anew.
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        version = msgspec.json.decode(text, type=_Versioned).elinvar_audit
        if version != FORMAT_VERSION:
            raise SetupError(f"{path} is in format {version}; this release reads format {FORMAT_VERSION}")
        return msgspec.json.decode(text, type=Record)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise SetupError(f"{path} is not an audit record: {error}") from error


async def compare_record(record: Record, probe: Probe) -> Finding:
    """Checks that the server gives the recorded answers."""
    changes = []
    for entry in record.answers:
        body = {name: value for name, value in entry.body.items() if name != "n"}
        request = Request(entry.path, body | {"model": probe.client.model})
        try:
            found = (await probe.ask(request)).answer
        except ServerError as error:
            return failed(f"a recorded request is not answered: {error}", request)
        expected = Answer(entry.text, entry.finish_reasons, entry.tokens, entry.logprobs)
        if change := difference(expected, found):
            changes.append((request, change))
    count = len(record.answers)
    if changes:
        other = "" if record.model == probe.client.model else f" of {record.model!r}"
        return failed(f"{len(changes)} of {count} answers differ from the record{other}", *changes[0])
    return passed(
        f"{count} answers had the same {compared(found if expected.tokens else expected)} as recorded"
    )
