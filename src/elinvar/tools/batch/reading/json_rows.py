"""Turns JSON into rows: its lines or elements, or those of the list in {"prompts": [...]}."""

import itertools
import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, TextIO

from elinvar.errors import RequestError
from elinvar.server.serializing import Json
from elinvar.tools.batch.options import Reading
from elinvar.tools.batch.reading.columns import find_columns, id_name, is_known, listed, names_a_prompt
from elinvar.tools.batch.reading.json_pieces import Piece, split_json, split_values
from elinvar.tools.batch.reading.rows import NOT_TEXT, UNDECODABLE, InputError, Row
from elinvar.tools.batch.reading.vocabulary import PLURALS, SYSTEM_NAMES, VOCABULARIES, simplified

_LIST_NAMES = (*PLURALS, "requests", "rows", "data", "items", "records", "examples", "pairs")
_ROW_FORMS = {
    "generate": "a string, or an object with prompt, messages or body",
    "embed": "a string, or an object with text or body",
    "rerank": "a pair of strings, or an object with query and document, or with body",
}
_OPENING = re.compile(r"""\{\s*("|'|\}|$)|\[\s*(["'{\[]|\]\s*$|$)""")
_COMMENTS = re.compile(r"\A(\s*//.*\n)+")
_WHOLE_STRING = re.compile(r'"([^"\\]|\\.)*("\s*,?)?')


def is_json(head: str) -> bool:
    """Whether text begins as an object or an array does, or most of its lines are JSON rows."""
    if begins_structure(_COMMENTS.sub("", head)):
        return True
    lines = [line.strip() for line in head.split("\n") if line.strip()]
    count = sum(begins_structure(line) or bool(_WHOLE_STRING.fullmatch(line)) for line in lines)
    has_request = any(re.match(r'\{.*"(prompt|messages|body)"\s*:', line) for line in lines)
    return has_request or 2 * count > len(lines)


def begins_structure(text: str) -> bool:
    """Prose may begin with a bracket too, as in [INST]."""
    return _OPENING.match(text.lstrip()) is not None


def json_rows(text: TextIO, head: str, options: Reading) -> Iterator[Row]:
    pieces = split_json(text, head)
    first = list(itertools.islice(pieces, 2))
    shared: Json = {}
    if len(first) == 1 and (unwrapped := _unwrap(first[0], options)):
        pieces, shared = unwrapped
        first = []
    for piece in itertools.chain(first, pieces):
        yield _row(piece, shared, options)


def _unwrap(piece: Piece, options: Reading) -> tuple[Iterator[Piece], Json] | None:
    """For an object that holds the rows in a list: those, and the settings beside it."""
    try:
        whole = json.loads(piece.text)
    except (ValueError, RecursionError):
        return None
    if not isinstance(whole, dict):
        return None
    if any(names_a_prompt(key, options) and _is_column(value) for key, value in whole.items()):
        raise InputError('has an object for each column; save it with orient="records", as one for each row')
    if whole.keys() & {"prompt", "messages", "body"}:
        return None
    if any(names_a_prompt(key, options) and isinstance(value, str) for key, value in whole.items()):
        return None
    keys = [key for key, value in whole.items() if _holds_rows(key, value, options)]
    if not keys:
        return None
    if options.task == "rerank" and any(names_a_prompt(key, options) for key in keys) and len(whole) > 1:
        raise InputError(f"has {listed(whole)} side by side; write one object for each query")
    if len(keys) > 1:
        raise InputError(f"has the lists {listed(keys)}; keep only the one with the prompts")
    elements = whole.pop(keys[0])
    shared = {
        key: value
        for key, value in whole.items()
        if is_known(key, options) and not names_a_prompt(key, options)
    }
    if (own_id := id_name(list(shared), options)) is not None:
        if isinstance(shared[own_id], list):
            raise InputError(
                f"has {listed([own_id, *keys])} as separate lists; write one object for each row"
            )
        del shared[own_id]
    return _elements(piece, elements), shared


def _is_column(value: object) -> bool:
    """As pandas writes one by default."""
    return isinstance(value, dict) and "0" in value


def _holds_rows(key: str, value: object, options: Reading) -> bool:
    if not isinstance(value, list):
        return False
    if simplified(key) in _LIST_NAMES or names_a_prompt(key, options):
        return True
    return not is_known(key, options) and bool(value) and all(isinstance(each, dict) for each in value)


def _elements(whole: Piece, elements: list[Any]) -> Iterator[Piece]:
    """Finds a list in the text that it was parsed from, for its elements' lines."""
    for match in re.finditer(r'(?<!\\)"\s*:\s*\[', whole.text):
        with suppress(ValueError):
            value, end = json.JSONDecoder().raw_decode(whole.text, match.end() - 1)
            if value == elements:
                return split_values(whole, match.end(), end - 1)
    return (Piece(whole.line, json.dumps(each)) for each in elements)


def _row(piece: Piece, shared: Json, options: Reading) -> Row:
    # As release 0.1.0 has it, so that its runs resume.
    try:
        canonical = json.dumps(json.loads(piece.text), sort_keys=True).encode()
    except (ValueError, RecursionError):
        canonical = piece.text.encode(errors="backslashreplace")
    if shared:
        canonical += json.dumps(shared, sort_keys=True).encode()
    custom_id = None
    try:
        values = _decode(piece.text, options)
        if (name := id_name(list(values), options)) is not None:
            custom_id = _checked_id(values[name])
        if UNDECODABLE in piece.text:
            raise RequestError("row", NOT_TEXT)
        fields = _fields(shared | values, options)
    except RequestError as error:
        return Row(piece.line, {}, canonical, custom_id, error)
    return Row(piece.line, fields, canonical, custom_id)


def _decode(text: str, options: Reading) -> Json:
    """Python's parser takes NaN, which pandas writes for an empty cell."""
    try:
        value = json.loads(text.removesuffix(","))
    except json.JSONDecodeError as error:
        raise RequestError("row", f"is not valid JSON: {error.msg} (character {error.pos + 1})") from None
    except (ValueError, RecursionError) as error:
        raise RequestError("row", f"is not valid JSON: {error}") from None
    match value:
        case dict():
            return value
        case str():
            return {(options.prompt_column or [VOCABULARIES[options.task].noun])[0]: value}
        case [{"role": _}, *_]:
            return {"messages": value}
        case [str(query), str(document)] if options.task == "rerank":
            return {"query": query, "document": document}
    raise RequestError("row", f"must be {_ROW_FORMS[options.task]}")


def _checked_id(value: object) -> object:
    try:
        json.dumps(value, ensure_ascii=False).encode()
    except (UnicodeError, RecursionError):
        raise RequestError("id", NOT_TEXT) from None
    return value


def _fields(values: Json, options: Reading) -> Json:
    values = {name: value for name, value in values.items() if not _is_gap(name, value)}
    if "body" in values and not options.prompt_column and not _is_data(values, options):
        return values
    columns = find_columns(list(values), options)
    if options.task != "generate":
        return columns.rename(values)
    # The route ignores an unknown key, or refuses it by name.
    others = {name: values[name] for name in columns.unused if name not in ("prompt", "messages", "body")}
    return others | columns.rename(values)


def _is_gap(name: str, value: object) -> bool:
    """A table's empty cell, under a name that decides what kind of request a row is."""
    is_empty = value is None or (isinstance(value, float) and math.isnan(value))
    return is_empty and simplified(name) in ("messages", "body", *SYSTEM_NAMES)


def _is_data(values: Json, options: Reading) -> bool:
    """Whether `body` is a column beside a prompt, such as an email's, and not a request."""
    if isinstance(values["body"], dict):
        return False
    return options.task != "generate" or bool(values.keys() & {"prompt", "messages"})
