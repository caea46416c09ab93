"""Takes JSON schemas apart, for the formats whose arguments are not written as JSON."""

from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote

from elinvar.text.chat.tools import Schema

ANYTHING: Schema = {}

_NUMBER_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_PLAIN_OBJECT_KEYWORDS = ("properties", "required", "additionalProperties")
_KEYWORDS = {
    "null": (),
    "boolean": (),
    "integer": _NUMBER_KEYWORDS,
    "number": _NUMBER_KEYWORDS,
    "string": ("minLength", "maxLength", "pattern", "format"),
    "array": ("items", "prefixItems", "additionalItems", "minItems", "maxItems"),
    "object": (*_PLAIN_OBJECT_KEYWORDS, "patternProperties", "minProperties", "maxProperties"),
}
"""By type: the keywords that llguidance enforces."""
_CONSTRAINTS = {"type", "enum", *(keyword for keywords in _KEYWORDS.values() for keyword in keywords)}
_TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}
# References can make a small schema stand for very many branches.
_MAX_PARTS = 512


class SchemaError(Exception):
    """A schema cannot be taken apart. The message says what it has."""


class Property(NamedTuple):
    key: str
    schema: Any
    is_required: bool


def type_of(value: object) -> str:
    return _TYPES.get(type(value), "object")


def has_type(value: object, kind: str) -> bool:
    if isinstance(value, float) and kind == "integer":
        return value.is_integer()
    return type_of(value) == kind or (type_of(value), kind) == ("integer", "number")


def branches(schema: object, root: Schema) -> list[Schema]:
    """Schemas of one `type` each, without references or unions, which together allow what `schema` does."""
    found = []
    for flat in _Flattener(root).flatten(schema):
        kinds = flat.get("type", [kind for kind in _KEYWORDS if kind != "integer"])
        for kind in kinds:
            branch = {"type": kind} | {key: flat[key] for key in _KEYWORDS[kind] if key in flat}
            if "enum" in flat:
                branch["enum"] = [value for value in flat["enum"] if has_type(value, kind)]
            if branch.get("enum") != []:
                found.append(branch)
    return found


def allows_anything(found: list[Schema]) -> bool:
    """Whether these branches leave a value free."""
    return {branch["type"] for branch in found if len(branch) == 1} >= _KEYWORDS.keys() - {"integer"}


def properties(branch: Schema) -> tuple[list[Property], Any]:
    """An object's named properties, and the schema of all others."""
    if others := branch.keys() - {"type", *_PLAIN_OBJECT_KEYWORDS}:
        raise SchemaError(f"an object with {min(others)}")
    other = branch.get("additionalProperties", ANYTHING)
    required = dict.fromkeys(branch.get("required", ()), other)
    listed = branch.get("properties", {})
    schemas = listed | {key: schema for key, schema in required.items() if key not in listed}
    named = [Property(key, schema, key in required) for key, schema in schemas.items()]
    return named, other


def self_contained(schema: object, root: Schema) -> Schema:
    """A part of `root`, with definitions of its own for all that it refers to."""
    names: dict[str, str] = {}
    definitions: Schema = {}

    def copied(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(copied, value))
        if not isinstance(value, dict):
            return value
        copy = {key: copied(item) for key, item in value.items()}
        if isinstance(reference := value.get("$ref"), str):
            if reference not in names:
                names[reference] = str(len(names))
                definitions[names[reference]] = copied(_resolve(reference, root))
            copy["$ref"] = f"#/$defs/{names[reference]}"
        return copy

    whole = copied(schema) if isinstance(schema, dict) else {}
    return whole | {"$defs": definitions} if definitions else whole


class _Flattener:
    """Resolves references, unions and intersections. It takes schemas that nobody has checked."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._parts = 0

    def flatten(self, schema: object, depth: int = 0) -> list[Schema]:
        self._count(depth)
        if not isinstance(schema, dict):
            return [] if schema is False else [{}]
        flats = [_own_constraints(schema)]
        for choices in self._conjuncts(schema):
            inner = [flat for choice in choices for flat in self.flatten(choice, depth + 1)]
            flats = [self._both(one, other) for one in flats for other in inner]
        return flats

    def _conjuncts(self, schema: Schema) -> Iterator[list[Any]]:
        """Lists of schemas. A value must fit one of each list."""
        if "$ref" in schema:
            yield [_resolve(schema["$ref"], self._root)]
        if "const" in schema:
            yield [{"enum": [schema["const"]]}]
        for keyword in ("anyOf", "oneOf"):  # llguidance takes oneOf only if its choices exclude each other.
            if keyword in schema:
                yield _as_list(schema, keyword)
        if "allOf" in schema:
            yield from ([part] for part in _as_list(schema, "allOf"))

    def _both(self, one: Schema, other: Schema) -> Schema:
        self._count(0)
        both = one | other
        for key in sorted(one.keys() & other.keys()):
            if key == "type":
                kinds = [kind for kind in _KEYWORDS if _covers(one[key], kind) and _covers(other[key], kind)]
                both[key] = [kind for kind in kinds if kind != "integer" or "number" not in kinds]
            elif key == "required":
                both[key] = one[key] + other[key]
            elif key == "properties" and not one[key].keys() & other[key].keys():
                both[key] = one[key] | other[key]
            elif one[key] != other[key]:
                raise SchemaError(f"two schemas for one value that both set {key}")
        for part in (one, other):
            if "additionalProperties" in part and part.get("properties") != both.get("properties"):
                raise SchemaError("additionalProperties beside another schema's properties")
        return both

    def _count(self, depth: int) -> None:
        self._parts += 1
        if self._parts > _MAX_PARTS or depth > 32:
            raise SchemaError("too many references or unions for one value")


def _covers(kinds: list[str], kind: str) -> bool:
    return kind in kinds or (kind == "integer" and "number" in kinds)


def _own_constraints(schema: Schema) -> Schema:
    own = {key: value for key, value in schema.items() if key in _CONSTRAINTS}
    if isinstance(own.get("type"), str):
        own["type"] = [own["type"]]
    for keyword in own.keys() & {"type", "enum", "required"}:
        _as_list(own, keyword)
    if "type" in own:
        if not all(isinstance(kind, str) and kind in _KEYWORDS for kind in own["type"]):
            raise SchemaError("an unknown type")
        own["type"] = list(dict.fromkeys(own["type"]))
    if not isinstance(own.get("properties", {}), dict):
        raise SchemaError("properties that are no object")
    return own


def _as_list(schema: Schema, keyword: str) -> list[Any]:
    if not isinstance(value := schema[keyword], list):
        raise SchemaError(f"a {keyword} that is no list")
    return value


def _resolve(reference: object, root: Schema) -> Any:
    problem = SchemaError("a reference that is no pointer into the schema")
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        raise problem
    found: Any = root
    for step in unquote(reference).split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        try:
            found = found[int(key) if isinstance(found, list) else key]
        except (LookupError, TypeError, ValueError):
            raise problem from None
    return found
