"""The keywords of JSON Schema that constrain a value. All others are annotations."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

KINDS = ("null", "boolean", "number", "string", "array", "object")
_KINDS_OF_TYPES = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}


def kind_of(value: object) -> str:
    return _KINDS_OF_TYPES.get(type(value), "number")


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


class Form(NamedTuple):
    """What a keyword's value must look like."""

    words: str
    fits: Callable[[Any], bool]


def is_number(value: Any) -> bool:
    """Integers are exact, up to the size of the largest float."""
    return type(value) in (int, float) and abs(value) <= sys.float_info.max


def _is_schema(value: Any) -> bool:
    return isinstance(value, dict | bool)


def _is_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def _is_schemas(value: Any) -> bool:
    return isinstance(value, list) and all(map(_is_schema, value))


_ANY = Form("anything", lambda value: True)
_TYPES = Form(
    "one of JSON's types, or a list of them",
    lambda value: all(name in (*KINDS, "integer") for name in listed(value)),
)
_LIST = Form("a list", lambda value: isinstance(value, list))
_TEXT = Form("a string", lambda value: isinstance(value, str))
_FLAG = Form("true or false", lambda value: isinstance(value, bool))
_NUMBER = Form("a number", is_number)
_BOUND = Form("a number", lambda value: is_number(value) or isinstance(value, bool))
_STEP = Form("a number above 0", lambda value: is_number(value) and value > 0)
_COUNT = Form("a count", lambda value: is_number(value) and value >= 0 and value == int(value))
_NAMES = Form("a list of names", _is_names)
_SCHEMA = Form("a schema", _is_schema)
_SCHEMAS = Form("a list of schemas", _is_schemas)
_ITEMS = Form("a schema", lambda value: _is_schema(value) or _is_schemas(value))
_MAP = Form("an object", lambda value: isinstance(value, dict))
_DEPENDENCIES = Form(
    "an object of schemas or lists of names",
    lambda value: isinstance(value, dict) and all(_is_schema(v) or _is_names(v) for v in value.values()),
)


class Keyword(NamedTuple):
    kind: str | None
    """The kind of value that it constrains, or None for all."""
    form: Form
    first_draft: int = 3
    last_draft: int = 2020
    is_always_obeyed: bool = False
    """People write it in other drafts too, where validators pass over it."""


KEYWORDS = {
    "type": Keyword(None, _TYPES),
    "enum": Keyword(None, _LIST),
    "const": Keyword(None, _ANY, 6, is_always_obeyed=True),
    "$ref": Keyword(None, _TEXT),
    "allOf": Keyword(None, _SCHEMAS),
    "anyOf": Keyword(None, _SCHEMAS),
    "oneOf": Keyword(None, _SCHEMAS),
    "not": Keyword(None, _SCHEMA),
    "if": Keyword(None, _SCHEMA, 7),
    "minimum": Keyword("number", _NUMBER),
    "maximum": Keyword("number", _NUMBER),
    "exclusiveMinimum": Keyword("number", _BOUND),
    "exclusiveMaximum": Keyword("number", _BOUND),
    "multipleOf": Keyword("number", _STEP),
    "minLength": Keyword("string", _COUNT),
    "maxLength": Keyword("string", _COUNT),
    "pattern": Keyword("string", _TEXT),
    "format": Keyword("string", _ANY, last_draft=0, is_always_obeyed=True),
    "minItems": Keyword("array", _COUNT),
    "maxItems": Keyword("array", _COUNT),
    "prefixItems": Keyword("array", _SCHEMAS, 2020),
    "items": Keyword("array", _ITEMS),
    "additionalItems": Keyword("array", _SCHEMA),
    "uniqueItems": Keyword("array", _FLAG),
    "minProperties": Keyword("object", _COUNT),
    "maxProperties": Keyword("object", _COUNT),
    "required": Keyword("object", _NAMES),
    "properties": Keyword("object", _MAP),
    "patternProperties": Keyword("object", _MAP),
    "additionalProperties": Keyword("object", _SCHEMA),
    "propertyNames": Keyword("object", _SCHEMA, 6),
    "dependencies": Keyword("object", _DEPENDENCIES, last_draft=7, is_always_obeyed=True),
    "dependentRequired": Keyword("object", _DEPENDENCIES, 2019),
    "dependentSchemas": Keyword("object", _DEPENDENCIES, 2019),
}

UNSUPPORTED = {
    "contains": Keyword("array", _ANY, 6),
    "unevaluatedItems": Keyword("array", _ANY, 2019),
    "unevaluatedProperties": Keyword("object", _ANY, 2019),
    "$dynamicRef": Keyword(None, _ANY, 2020),
    "$recursiveRef": Keyword(None, _ANY, 2019, 2019),
    "divisibleBy": Keyword("number", _ANY, last_draft=3),
    "disallow": Keyword(None, _ANY, last_draft=3),
    "extends": Keyword(None, _ANY, last_draft=3),
}
