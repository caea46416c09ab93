"""Turns the formats that a request may ask for into one checked grammar for llguidance."""

import json
from typing import Any, TypeAlias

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


def format_part(params: SamplingParams) -> Part | None:
    """The checked grammar of the format that `params` ask for, if they ask for one."""
    field = next((name for name in FORMATS if getattr(params, name) is not None), None)
    if field is None:
        return None
    if params.json_schema is not None:
        part = json_part(json.loads(params.json_schema))
    elif params.regex is not None:
        part = json.loads(LLMatcher.grammar_from_regex(params.regex))["grammars"][0]
    elif params.choice is not None:
        part = {"lark_grammar": "start: CHOICE\nCHOICE: " + " | ".join(map(literal, params.choice))}
    else:
        try:
            part = {"lark_grammar": any_to_lark(params.grammar or "")}
        except Exception as error:  # The converter raises nothing more specific.
            raise RequestError(field, f"is invalid: {str(error)[:300]}") from None
    return checked(field, part)


def checked(field: str, part: Part) -> Part:
    """Returns `part`, or raises for `field` if it is invalid. This takes up to a second, without the GIL."""
    if problem := LLMatcher.validate_grammar(joined(part).source, limits=LIMITS):
        raise RequestError(field, f"is invalid or not supported: {' '.join(problem.split())[:300]}")
    return part


def joined(main: Part, has_prose: bool = False, **named: Part) -> Grammar:
    """One grammar from a main part and the named parts that it refers to."""
    parts = [main, *(part | {"name": name} for name, part in named.items())]
    return Grammar(json.dumps({"grammars": parts}), has_prose)
