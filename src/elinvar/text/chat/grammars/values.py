"""A schema as a graph of values, in which every choice can be completed."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

from elinvar.text.chat.grammars.branch import FREE, ROOT, Branch, Part, Parts
from elinvar.text.chat.grammars.expansion import Expansion
from elinvar.text.chat.grammars.places import Document, SchemaError, Site, TooLargeError
from elinvar.text.chat.grammars.regular import (
    ANY_TEXT,
    LanguageError,
    Regular,
    any_of,
    both,
    check_lexer,
    either,
    has_intersection,
    probe,
    without,
)
from elinvar.text.chat.grammars.schema_reader import SchemaReader
from elinvar.text.chat.lark import TERMINALS, byte_matcher

_T = TypeVar("_T")

_CONTROL_TOKEN = re.compile(r"<\[[0-9]+\]>")
MAX_UNIQUE_ITEMS = 64
"""A rule's parameter has one bit for each."""
_MAX_KINDS_OF_KEYS = 128
_MAX_RELAXATIONS = 200
# llguidance compiles rules by recursion.
_MAX_DEPTH = 64


@dataclass(eq=False)
class Value:
    """It has one of these shapes."""

    shapes: list["Shape"] = field(default_factory=list)
    cause: Site = ROOT
    """The keyword to blame if it has none."""

    @property
    def is_free(self) -> bool:
        branches = [shape.branch for shape in self.shapes]
        return all(free in branches for free in FREE)


class Member(NamedTuple):
    key: str
    value: Value
    is_required: bool


class OtherMember(NamedTuple):
    """Properties that no schema names."""

    keys: Regular
    value: Value


@dataclass(eq=False)
class Shape:
    """A branch, with the values that it holds."""

    branch: Branch
    members: list[Member] = field(default_factory=list)
    others: list[OtherMember] = field(default_factory=list)
    prefix: list[Value] = field(default_factory=list)
    rest: Value | None = None


def unique_choices(shape: Shape) -> list[tuple[str, Any]] | None:
    """The kinds and values of an array's items, if they are few enough to be kept from repeating."""
    branches = [each.branch for each in shape.rest.shapes] if shape.rest and not shape.prefix else []
    scalars = dict.fromkeys((branch.kind, value) for branch in branches for value in branch.values or ())
    are_listed = bool(branches) and all(branch.values for branch in branches)
    return list(scalars) if are_listed and len(scalars) <= MAX_UNIQUE_ITEMS else None


def with_values(schema: Any, write: Callable[[Value], _T], fallback: Any = None) -> _T:
    """What `write` makes of a schema's values. Both raise `SchemaError` for what cannot be enforced.

    With a `fallback`, such a keyword is left out instead. That schema serves if no keyword is to blame.
    """
    relaxed: set[Site] | None = None if fallback is None else set()
    reader = SchemaReader(Document(schema), relaxed)
    for _ in range(_MAX_RELAXATIONS):
        try:
            return write(_Graph(reader).build())
        except RecursionError:
            if relaxed is None:
                raise SchemaError(ROOT, "has too many levels of references or unions") from None
            break
        except SchemaError as error:
            if relaxed is None:
                raise
            if isinstance(error, TooLargeError) or error.site in relaxed:
                break
            reader.relax(error)
    return with_values(fallback, write)


def checked_lark(start: str, rules: list[str]) -> str:
    """A whole grammar, within llguidance's limits."""
    grammar = "\n".join([f"start: {start}", *rules, *TERMINALS])
    # A control token is as simple as a byte.
    if problem := byte_matcher(_CONTROL_TOKEN.sub("<[0]>", grammar)).get_error():
        raise TooLargeError(ROOT, f"is too large for llguidance: {problem.splitlines()[0][:200]}")
    return grammar


class _Graph:
    def __init__(self, reader: SchemaReader) -> None:
        self._reader = reader
        self._expansion = Expansion(reader)
        self._values: dict[Parts, Value] = {}
        self._pending: list[tuple[Parts, int]] = []
        self._depth = 0

    def build(self) -> Value:
        root = self._value(self._reader.parts(Part(self._reader.document.root, "narrow")))
        while self._pending:
            parts, self._depth = self._pending.pop()
            value = self._values[parts]
            value.shapes = [self._shape(branch) for branch in self._expansion.branches(parts) or ()]
            value.cause = self._expansion.causes[parts]
        _prune(list(self._values.values()))
        if self._reader.relaxed is not None:
            # This is common, and each error would cost another attempt.
            for shape in (shape for value in self._values.values() for shape in value.shapes):
                if shape.branch.is_unique and not unique_choices(shape):
                    shape.branch = replace(shape.branch, is_unique=False)
        if not root.shapes:
            raise SchemaError(root.cause, "allows no value that can be generated")
        return root

    def _value(self, parts: Parts) -> Value:
        self._reader.count(parts[-1].place.site("the schema") if parts else ROOT, 1)
        if parts not in self._values and self._depth > _MAX_DEPTH and self._reader.relaxed is not None:
            parts = ()
        if parts not in self._values:
            self._values[parts] = Value()
            self._pending.append((parts, self._depth + 1))
        return self._values[parts]

    def _shape(self, branch: Branch) -> Shape:
        reader = self._reader
        if branch.kind == "array":
            length = reader.prefix_length(branch)
            *prefix, rest = (self._value(reader.item(branch, index)) for index in range(length + 1))
            return Shape(branch, prefix=prefix, rest=rest)
        try:
            if branch.languages and not branch.values and has_intersection(branch.language):
                check_lexer(branch.language)
            if branch.kind != "object":
                return Shape(branch)
            keys = self._keys(branch)
            members = [
                Member(key, self._named_value(branch, key, keys), key in branch.required)
                for key in branch.keys
            ]
            return Shape(branch, members, list(self._others(branch, keys)))
        except LanguageError as error:
            raise branch.error(str(error), "pattern", "patternProperties", "propertyNames") from None

    def _named_value(self, branch: Branch, key: str, keys: Regular) -> Value:
        if keys is ANY_TEXT or probe(keys).holds(key):
            return self._value(self._reader.member(branch, key))
        return Value(cause=branch.site("propertyNames"))

    def _keys(self, branch: Branch) -> Regular:
        """The keys that an object may have."""
        schemas = (self._reader.child(part, name) for name, part in branch.rules if name == "propertyNames")
        found = self._expansion.branches(self._reader.parts(*schemas)) or ()
        return either(*(each.texts for each in found if each.kind == "string"))

    def _others(self, branch: Branch, keys: Regular) -> Iterator[OtherMember]:
        """One for each set of patterns that a key can match."""
        reader = self._reader
        kinds: list[tuple[Regular, list[tuple[Part, str]]]] = [(keys, [])]
        for part in (part for name, part in branch.rules if name == "patternProperties"):
            for pattern in reader.listed(part, "patternProperties"):
                matching = reader.language(part, "patternProperties", pattern, is_wide=False)
                failing = without(reader.language(part, "patternProperties", pattern, is_wide=True))
                split = [
                    (both(language, matching), [*matches, (part, pattern)]) for language, matches in kinds
                ]
                split += [(both(language, failing), matches) for language, matches in kinds]
                kinds = [kind for kind in split if not probe(kind[0]).is_empty]
                if len(kinds) > _MAX_KINDS_OF_KEYS:
                    raise LanguageError("has too many patterns that overlap")
        for language, matches in kinds:
            if language is not ANY_TEXT and probe(both(language, without(any_of(branch.keys)))).is_empty:
                continue
            parts = [reader.child(part, "patternProperties", pattern) for part, pattern in matches]
            parts += [
                reader.child(part, name)
                for name, part in branch.rules
                if name == "additionalProperties" and all(part != owner for owner, _ in matches)
            ]
            yield OtherMember(language, self._value(reader.parts(*parts)))


def _prune(values: list[Value]) -> None:
    """Removes all that cannot be completed, such as an object that requires itself."""
    possible: set[Value] = set()
    count = -1
    while count < len(possible):
        count = len(possible)
        for value in reversed(values):
            if value not in possible and any(not _obstacle(shape, possible) for shape in value.shapes):
                possible.add(value)
    causes = {value: _cause(value, possible) for value in values if value not in possible}
    for value in values:
        value.cause = causes.get(value, value.cause)
        value.shapes = [_trimmed(shape, possible) for shape in value.shapes if not _obstacle(shape, possible)]


def _obstacle(shape: Shape, possible: set[Value]) -> Value | Site | None:
    """What keeps a shape from being completed: a value that it needs, or a keyword of its own."""
    branch = shape.branch
    needed = [member.value for member in shape.members if member.is_required] + shape.prefix[: branch.fewest]
    if shape.rest and branch.fewest > len(shape.prefix):
        needed.append(shape.rest)
    if missing := next((value for value in needed if value not in possible), None):
        return missing
    if branch.kind == "object" and branch.fewest:
        named = sum(member.value in possible for member in shape.members)
        if named < branch.fewest and not any(other.value in possible for other in shape.others):
            return branch.site("minProperties")
    return None


def _cause(value: Value, possible: set[Value]) -> Site:
    """The innermost keyword that leaves a value without shapes."""
    passed = set()
    site = value.cause
    while value.shapes and value not in passed:
        passed.add(value)
        shape = value.shapes[0]
        obstacle = _obstacle(shape, possible)
        if not isinstance(obstacle, Value):
            return obstacle or site
        site = shape.branch.site("required", "minItems")
        value = obstacle
    return site if value.shapes or value.cause.keyword == ROOT.keyword else value.cause


def _trimmed(shape: Shape, possible: set[Value]) -> Shape:
    """The shape without the items and properties that it can never have."""
    items = [*shape.prefix, shape.rest] if shape.rest else []
    most = next((index for index, item in enumerate(items) if item not in possible), None)
    return replace(
        shape,
        branch=shape.branch.counting(most=most),
        members=[member for member in shape.members if member.value in possible],
        others=[other for other in shape.others if other.value in possible],
        prefix=shape.prefix[:most],
        rest=shape.rest if most is None else None,
    )
