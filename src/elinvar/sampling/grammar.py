"""Turns the formats that a request may ask for into one checked grammar for llguidance."""

import json
from typing import Any, NamedTuple, TypeAlias

import msgspec
from llguidance import LLMatcher
from llguidance.gbnf_to_lark import any_to_lark

from elinvar.errors import RequestError
from elinvar.sampling.params import FORMATS, SamplingParams
from elinvar.text.chat.grammars.places import SchemaError
from elinvar.text.chat.grammars.value_grammar import ValueGrammar
from elinvar.text.chat.grammars.values import Value, checked_lark, with_values
from elinvar.text.chat.lark import LarkWriter, literal, problem_of

Part: TypeAlias = dict[str, Any]
"""One of llguidance's grammars, which a Lark grammar can refer to by name."""


class Grammar(msgspec.Struct, frozen=True, array_like=True):
    """A whole grammar, as the JSON text that llguidance compiles."""

    source: str
    has_prose: bool = False
    """Wherever the answer could end, it is in free text, which a stop string may cut."""


class Format(NamedTuple):
    """The one of `FORMATS` that a request sets, and its value."""

    field: str
    value: Any


def format_of(params: SamplingParams) -> Format | None:
    asked = (Format(name, getattr(params, name)) for name in FORMATS)
    return next((each for each in asked if each.value is not None), None)


def format_part(asked: Format) -> Part:
    """A format's checked grammar. It belongs in a sandbox process."""
    field, value = asked
    part: Part
    if field == "json_schema":
        try:
            return {"lark_grammar": with_values(json.loads(value), _json_lark)}
        except SchemaError as error:
            raise RequestError(field, f"is invalid or not supported: {error}") from None
    if field == "regex":
        part = json.loads(LLMatcher.grammar_from_regex(value))["grammars"][0]
    elif field == "choice":
        part = {"lark_grammar": "start: CHOICE\nCHOICE: " + " | ".join(map(literal, value))}
    else:
        try:
            part = {"lark_grammar": any_to_lark(value)}
        except Exception as error:  # The converter raises nothing more specific.
            raise RequestError(field, f"is invalid: {str(error)[:300] or type(error).__name__}") from None
    check_whole(field, joined(part))
    return part


def _json_lark(value: Value) -> str:
    lark = LarkWriter()
    return checked_lark(ValueGrammar(lark).value(value), lark.rules)


def check_whole(field: str, grammar: Grammar) -> None:
    """Raises for `field` if the grammar is invalid. Some grammars crash llguidance here."""
    if problem := problem_of(grammar.source):
        raise RequestError(field, f"is invalid or not supported: {problem}")


def joined(main: Part, has_prose: bool = False, **named: Part) -> Grammar:
    """One grammar from a main part and the named parts that it refers to."""
    parts = [main, *(part | {"name": name} for name, part in named.items())]
    return Grammar(json.dumps({"grammars": parts}), has_prose)
