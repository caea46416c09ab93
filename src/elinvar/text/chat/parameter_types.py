"""The types that a tool's parameter may have, for parsing the formats that write values without them.

It runs while a reply streams, on schemas that nobody has checked. So its work is bounded, and where it cannot
tell, it allows more. The grammar asks it too, and leaves out the strings that would be misread.
"""

import itertools
from typing import Any

from elinvar.text.chat.grammars.keywords import KINDS, kind_of, listed
from elinvar.text.chat.grammars.places import pointer_steps
from elinvar.text.chat.tools import Schema, Tool

_ANY_TYPE: list[Schema] = [{"type": kind} for kind in KINDS]
_MAX_PARTS = 512
_MAX_DEPTH = 32
_MAX_VALUES = 50_000


def parameter_types(tool: Tool, key: str | None) -> list[Schema]:
    """Schemas with one `type` and perhaps an `enum`. A key of None stands for any that is not listed."""
    return _Walk(tool.parameters).types(tool.parameters, (key,), 0) or _ANY_TYPE


def has_type(value: object, kind: str) -> bool:
    if kind == "integer":
        return type(value) is int or (isinstance(value, float) and value.is_integer())
    return kind_of(value) == kind


def allows_anything(types: list[Schema]) -> bool:
    return all(each in types for each in _ANY_TYPE)


class _Walk:
    def __init__(self, root: Schema) -> None:
        self._root = root
        self._parts = 0
        self._values = 0

    def types(self, schema: Any, path: tuple[str | None, ...], depth: int) -> list[Schema]:
        """Of the value that `path` leads to, within one that fits `schema`."""
        self._parts += 1
        if not isinstance(schema, dict) or self._parts > _MAX_PARTS or depth > _MAX_DEPTH:
            return [] if schema is False else _ANY_TYPE
        found = self.types(_member(schema, path[0]), (), depth + 1) if path else self._own_types(schema)
        conjuncts = [[self._target(schema)], schema.get("anyOf"), schema.get("oneOf")]
        conjuncts += [[part] for part in listed(schema.get("allOf", []))[:_MAX_PARTS]]
        for choices in conjuncts:
            if isinstance(choices, list) and choices != [None] and len(choices) <= _MAX_PARTS:
                allowed = [each for choice in choices for each in self.types(choice, path, depth + 1)]
                found = self._common(found, allowed)
        return found

    def _own_types(self, schema: Schema) -> list[Schema]:
        names = listed(schema.get("type", list(KINDS)))[: len(KINDS) + 1]
        are_known = all(name in (*KINDS, "integer") for name in names)
        types = [{"type": name} for name in names] if are_known else _ANY_TYPE
        for values in (schema.get("enum"), [schema["const"]] if "const" in schema else None):
            if isinstance(values, list):
                types = self._common(types, [{"type": kind, "enum": values} for kind in KINDS])
        return types

    def _common(self, ones: list[Schema], others: list[Schema]) -> list[Schema]:
        """At least all that both allow, with one schema for each type."""
        found: dict[str, Schema] = {}
        for one, other in itertools.product(ones, others):
            kinds = {one["type"], other["type"]}
            if len(kinds) > 1 and kinds != {"integer", "number"}:
                continue
            kind = min(kinds)
            values = one.get("enum", other.get("enum"))
            self._values += len(values or ())
            if values is None or self._values > _MAX_VALUES:
                found[kind] = {"type": kind}
            elif kept := [value for value in values if has_type(value, kind)]:
                found.setdefault(kind, {"type": kind, "enum": []}).get("enum", []).extend(kept)
        return list(found.values())

    def _target(self, schema: Schema) -> Any:
        """What a plain pointer refers to, or None."""
        reference = schema.get("$ref")
        if not isinstance(reference, str) or not reference.startswith("#"):
            return None
        found: Any = self._root
        try:
            for step in pointer_steps(reference):
                found = found[int(step) if isinstance(found, list) else step]
        except (LookupError, TypeError, ValueError):
            return None
        return found if found is not self._root or reference == "#" else None


def _member(schema: Schema, key: str | None) -> Any:
    properties = schema.get("properties")
    if isinstance(properties, dict) and key in properties:
        return properties[key]
    return True if "patternProperties" in schema else schema.get("additionalProperties", True)
