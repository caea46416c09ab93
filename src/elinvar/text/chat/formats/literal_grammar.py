"""Holds arguments that `LiteralParser` reads to a schema.

A value whose schema has no translation is written as JSON, which llguidance enforces and the parser reads.
"""

from abc import ABC, abstractmethod

from elinvar.text.chat.formats.base import as_json
from elinvar.text.chat.formats.literals import KEY_LETTERS
from elinvar.text.chat.lark import LarkWriter, literal, one_of
from elinvar.text.chat.scalars import scalar_pattern
from elinvar.text.chat.schemas import ANYTHING, Property, SchemaError, branches, properties, self_contained
from elinvar.text.chat.tools import Schema

_COMMA = "/, ?/"


class LiteralGrammar(ABC):
    """The grammar of one tool's arguments. A subclass says how strings and nested keys are written."""

    quotes_nested_keys = False
    colon = '":"'

    def __init__(self, lark: LarkWriter, root: Schema) -> None:
        self.lark = lark
        self._root = root
        self._rules: dict[int, str] = {}
        """By the identity of its schema: each value's rule."""

    @abstractmethod
    def string(self, branch: Schema) -> str:
        """An expression for a string."""

    def ordered(self, named: list[Property]) -> list[Property]:
        return named

    def value(self, schema: object) -> str:
        if id(schema) not in self._rules:
            name = self._rules[id(schema)] = self.lark.declare()
            try:
                choices = [self._branch(branch) for branch in branches(schema, self._root)]
            except SchemaError:
                choices = []
            self.lark.define(name, " | ".join(choices) or self.json(schema))
        return self._rules[id(schema)]

    def json(self, schema: object) -> str:
        return self.lark.json_value(self_contained(schema, self._root))

    def members(self, branch: Schema, after_key: str, quoted: bool) -> str:
        """An object's members, without its brackets."""
        named, other = properties(branch)
        listed = [
            (f"{_key(key, quoted)} {after_key} {self.value(schema)}", is_required)
            for key, schema, is_required in self.ordered(named)
            if schema is not False
        ]
        if other is False:
            return self.lark.members(listed, None, _COMMA)
        other_key = self.lark.other_key([key for key, _, _ in named])
        if quoted:
            quote = literal('"')
            other_key = self.lark.terminal(f"{quote} {other_key} {quote}")
        return self.lark.members(listed, f"{other_key} {after_key} {self.value(other)}", _COMMA)

    def _branch(self, branch: Schema) -> str:
        if branch["type"] == "string":
            return self.string(branch)
        if branch["type"] == "object":
            return f'"{{" {self.members(branch, self.colon, self.quotes_nested_keys)} "}}"'
        if branch["type"] == "array":
            return f'"[" {self._items(branch)} "]"'
        pattern = scalar_pattern(branch)
        return self.lark.terminal(pattern) if pattern else self.json(branch)

    def _items(self, branch: Schema) -> str:
        items = branch.get("items", ANYTHING)
        if branch.keys() - {"type", "items", "minItems", "maxItems"} or isinstance(items, list):
            raise SchemaError("a tuple")
        if items is False or branch.get("maxItems") == 0:
            return ""
        item = self.value(items)
        fewest = int(branch.get("minItems", 0))
        most = int(branch["maxItems"]) - 1 if "maxItems" in branch else ""
        more = "" if most == 0 else f"({_COMMA} {item}){{{max(fewest - 1, 0)},{most}}}"
        return one_of([f"{item} {more}"]) + ("" if fewest else "?")


def _key(key: str, quoted: bool) -> str:
    can_be_bare = KEY_LETTERS.fullmatch(key) and key == key.strip() and key[:1] not in "\"'<"
    return literal(key if can_be_bare and not quoted else as_json(key))
