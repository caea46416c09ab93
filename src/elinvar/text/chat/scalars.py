"""Regular expressions, in Lark, for the strings, numbers and constants that a schema allows."""

import json
import re
from collections.abc import Iterator

from llguidance import regex_to_lark

from elinvar.text.chat.lark import literal, one_of
from elinvar.text.chat.schemas import SchemaError
from elinvar.text.chat.tools import Schema

PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
"""Many templates print values as Python does, so their models may too."""

_INTEGER = r"-?(0|[1-9][0-9]{0,99})"
_NUMBERS = {"integer": _INTEGER, "number": _INTEGER + r"(\.[0-9]{1,99})?([eE][+-]?[0-9]{1,2})?"}

_DAY = r"(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_FOURTH = "0[48]|[2468][048]|[13579][26]"
_DATE = f"([1-9][0-9]{{3}}-({_DAY})|([1-9][0-9]({_FOURTH})|({_FOURTH})00)-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{_CLOCK})"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_BYTE = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_URI_TEXT = "([A-Za-z0-9._~!$&'()*+,;=:@/?-]|%[0-9A-Fa-f]{2})*"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "email": rf"[A-Za-z0-9_%+-]+(\.[A-Za-z0-9_%+-]+)*@{_LABEL}(\.{_LABEL})+",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "uri": f"[A-Za-z][A-Za-z0-9+.-]*:{_URI_TEXT}(#{_URI_TEXT})?",
    "uuid": "[0-9A-Fa-f]{8}(-[0-9A-Fa-f]{4}){3}-[0-9A-Fa-f]{12}",
}
_PATTERN_PART = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|.", re.DOTALL)


def scalar_pattern(branch: Schema) -> str | None:
    """For a null, a boolean or a number. None if it has bounds, which llguidance's JSON must enforce."""
    kind = branch["type"]
    if kind in ("array", "object") or branch.keys() - {"type", "enum"}:
        return None
    if kind in _NUMBERS and "enum" not in branch:
        return _regex(_NUMBERS[kind])
    texts = [json.dumps(value) for value in branch.get("enum", [None] if kind == "null" else [True, False])]
    texts += [word for word, text in PYTHON_CONSTANTS.items() if text in texts]
    return one_of(list(map(literal, texts)))


def listed_strings(branch: Schema) -> list[str]:
    """Those of a string's `enum` that its other keywords allow."""
    if "pattern" in branch:
        raise SchemaError("a pattern beside an enum")
    shortest = branch.get("minLength", 0)
    return [text for text in branch["enum"] if shortest <= len(text) <= branch.get("maxLength", len(text))]


def string_pattern(branch: Schema, closer: str) -> str:
    """For a string as it is, without quotes or escapes, which therefore cannot hold `closer`."""
    if "enum" in branch:
        texts = [literal(text) for text in listed_strings(branch) if closer not in text]
        if not texts:
            raise SchemaError(f"no allowed string without {closer}")
        return one_of(texts)
    parts = []
    if "minLength" in branch or "maxLength" in branch:
        longest = int(branch["maxLength"]) if "maxLength" in branch else ""
        parts.append(f"/(?s:.{{{int(branch.get('minLength', 0))},{longest}}})/")
    if "pattern" in branch:
        parts.append(one_of(list(_searches(branch["pattern"]))))
    if "format" in branch:
        if branch["format"] not in _FORMATS:
            raise SchemaError(f"a string of the format {branch['format'][:40]!r}")
        parts.append(_regex(_FORMATS[branch["format"]]))
    return f"({' & '.join(parts)})" if parts else "TEXT"


def _searches(pattern: str) -> Iterator[str]:
    """A schema's pattern may match anywhere, and each of its alternatives has its own anchors."""
    depth = 0
    parts: list[str] = []
    for part in [*_PATTERN_PART.findall(pattern), "|"]:
        depth += (part == "(") - (part == ")")
        if part != "|" or depth:
            parts.append(part)
            continue
        starts = parts[:1] == ["^"]
        ends = parts[-1:] == ["$"]
        inner = "".join(parts[starts : len(parts) - ends])
        yield " ".join(["TEXT"] * (not starts) + [_regex(f"({inner})")] + ["TEXT"] * (not ends))
        parts = []


def _regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'dw')}/"
