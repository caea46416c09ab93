"""Answers kept in a file, to hold another machine or release to them. docs/formats.md gives the format."""

from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import msgspec

from elinvar.errors import SetupError
from elinvar.tools.audit.answers import Answer, Difference, difference
from elinvar.tools.audit.findings import Finding, failed, passed
from elinvar.tools.audit.pooling_probe import PoolingProbe, Values, passages, values_difference
from elinvar.tools.audit.probe import PoolingRoute, Probe, Request, Route, story
from elinvar.tools.audit.sameness import compared
from elinvar.tools.openai_client import ServerError

_ANSWERS_VERSION = 1
_POOLED_VERSION = 2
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


class _PooledEntry(msgspec.Struct):
    path: PoolingRoute
    body: dict[str, Any]
    values: Annotated[Values, msgspec.Meta(min_length=1)]


class AnswersRecord(_Versioned):
    model: str | None
    answers: Annotated[list[_Entry], msgspec.Meta(min_length=1, max_length=1000)]


class PooledRecord(_Versioned):
    """An embedder's vectors, or a reranker's scores."""

    model: str | None
    results: Annotated[list[_PooledEntry], msgspec.Meta(min_length=1, max_length=1000)]


Record: TypeAlias = AnswersRecord | PooledRecord
_BY_VERSION: dict[int, type[Record]] = {_ANSWERS_VERSION: AnswersRecord, _POOLED_VERSION: PooledRecord}


def check_writable(path: Path) -> None:
    """Raises unless a new record can be written here. It is called before any request is sent."""
    if path.exists():
        raise SetupError(f"{path} exists already; a record is never overwritten")
    if not path.parent.is_dir():
        raise SetupError(f"{path} cannot be written: there is no folder {path.parent}")


async def save_record(probe: Probe | PoolingProbe, path: Path) -> None:
    record = await (_record_answers(probe) if isinstance(probe, Probe) else _record_pooled(probe))
    data = msgspec.json.format(msgspec.json.encode(record))
    try:
        with ExitStack() as on_failure:
            with path.open("xb") as file:
                on_failure.callback(path.unlink)  # Part of a record would stand in the way of the next try.
                file.write(data + b"\n")
            on_failure.pop_all()
    except OSError as error:
        raise SetupError(f"{path} cannot be written: {error.strerror}") from error


async def _record_answers(probe: Probe) -> Record:
    """Six greedy and six seeded answers."""
    entries = []
    for number in range(12):
        sampling = {"temperature": 1, "seed": number} if number % 2 else {}
        request = probe.request(story(number), **sampling)
        answer = (await probe.ask(request)).answer
        body = _without_model(request)
        entries.append(
            _Entry(probe.path, body, answer.text, answer.finish_reasons, answer.tokens, answer.logprobs)
        )
    return AnswersRecord(_ANSWERS_VERSION, probe.client.model, entries)


async def _record_pooled(probe: PoolingProbe) -> Record:
    """Twelve texts' results, each computed alone."""
    texts = passages()
    entries = [
        _PooledEntry(probe.path, _without_model(probe.request([text])), values)
        for text, values in zip(texts, await probe.ask_alone(texts), strict=True)
    ]
    return PooledRecord(_POOLED_VERSION, probe.client.model, entries)


def _without_model(request: Request) -> dict[str, Any]:
    return {name: value for name, value in request.body.items() if name != "model"}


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
        if version not in _BY_VERSION:
            raise SetupError(f"{path} is in format {version}; this release reads up to {max(_BY_VERSION)}")
        return msgspec.json.decode(text, type=_BY_VERSION[version])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise SetupError(f"{path} is not an audit record: {error}") from error


async def compare_record(record: Record, probe: Probe | PoolingProbe) -> Finding:
    """Checks that the server gives what the record holds."""
    if isinstance(record, AnswersRecord) and isinstance(probe, Probe):
        return await _compare_answers(record, probe)
    if isinstance(record, PooledRecord) and isinstance(probe, PoolingProbe):
        return await _compare_pooled(record, probe)
    return failed(f"the record is of {record.model!r}, which is another kind of model", None)


async def _compare_answers(record: AnswersRecord, probe: Probe) -> Finding:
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
        return _departed(record, probe.client.model, f"{count} answers", changes)
    return passed(
        f"{count} answers had the same {compared(found if expected.tokens else expected)} as recorded"
    )


async def _compare_pooled(record: PooledRecord, probe: PoolingProbe) -> Finding:
    changes = []
    for entry in record.results:
        request = Request(entry.path, entry.body | {"model": probe.client.model})
        try:
            found = await probe.ask(request)
        except ServerError as error:
            return failed(f"a recorded request is not answered: {error}", request)
        if change := values_difference(entry.values, list(chain.from_iterable(found))):
            changes.append((request, change))
    counted = f"{len(record.results)} {probe.noun}s"
    if changes:
        return _departed(record, probe.client.model, counted, changes)
    return passed(f"{counted} had the same bits as recorded")


def _departed(
    record: Record, model: str | None, counted: str, changes: list[tuple[Request, Difference]]
) -> Finding:
    other = "" if record.model == model else f" of {record.model!r}"
    return failed(f"{len(changes)} of {counted} differ from the record{other}", *changes[0])
