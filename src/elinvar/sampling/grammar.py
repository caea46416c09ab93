"""Turns the formats that a request may ask for into one checked grammar for llguidance."""

import json
from typing import Any, NamedTuple, TypeAlias

import msgspec
from llguidance import LLMatcher, LLParserLimits
from llguidance.gbnf_to_lark import any_to_lark

from elinvar.errors import RequestError
from elinvar.sampling.params import FORMATS, SamplingParams
from elinvar.text.chat.lark import literal

Part: TypeAlias = dict[str, Any]
"""One of llguidance's grammars, which a Lark grammar can refer to by name."""

LIMITS = LLParserLimits(verbose_errors=False)

# These overrule a schema's own options, some of which would let invalid output through. JSON stays
# on one line, since a model that may write any whitespace sometimes writes nothing else.
_JSON_OPTIONS = {
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
    "lenient": False,
    "coerce_one_of": False,
}


class Grammar(msgspec.Struct, frozen=True, array_like=True):
    """A whole grammar, as the JSON text that llguidance compiles."""

    source: str
    has_prose: bool = False
    """Wherever the answer could end, it is in free text, which a stop string may cut."""


def json_part(schema: dict[str, Any]) -> Part:
    return {"json_schema": schema | {"x-guidance": _JSON_OPTIONS}}


class Format(NamedTuple):
    """The one of `FORMATS` that a request sets, and its value."""

    field: str
    value: Any


def format_of(params: SamplingParams) -> Format | None:
    asked = (Format(name, getattr(params, name)) for name in FORMATS)
    return next((each for each in asked if each.value is not None), None)


def format_part(asked: Format) -> Part:
    """A format's checked grammar. Like `checked`, it belongs in a sandbox process."""
    field, value = asked
    if field == "json_schema":
        part = json_part(json.loads(value))
    elif field == "regex":
        part = json.loads(LLMatcher.grammar_from_regex(value))["grammars"][0]
    elif field == "choice":
        part = {"lark_grammar": "start: CHOICE\nCHOICE: " + " | ".join(map(literal, value))}
    else:
        try:
            part = {"lark_grammar": any_to_lark(value)}
        except Exception as error:  # The converter raises nothing more specific.
            raise RequestError(field, f"is invalid: {str(error)[:300] or type(error).__name__}") from None
    return checked(field, part)


def checked(field: str, part: Part) -> Part:
    """Returns `part`, or raises for `field` if it is invalid. Some grammars crash llguidance here."""
    check_whole(field, joined(part))
    return part


def check_whole(field: str, grammar: Grammar) -> None:
    if problem := LLMatcher.validate_grammar(grammar.source, limits=LIMITS):
        raise RequestError(field, f"is invalid or not supported: {' '.join(problem.split())[:300]}")


def joined(main: Part, has_prose: bool = False, **named: Part) -> Grammar:
    """One grammar from a main part and the named parts that it refers to."""
    parts = [main, *(part | {"name": name} for name, part in named.items())]
    return Grammar(json.dumps({"grammars": parts}), has_prose)
