"""Takes from a branch the values that fit a schema, for `not`, `oneOf` and `if`.

What is left surely does not fit. It may be less than all that does not: an array fails `items` only by its
first item, and an object fails only by properties that some schema names.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Protocol

from elinvar.text.chat.grammars.branch import NEVER, Bound, Branch, Part, Parts, decimal
from elinvar.text.chat.grammars.keywords import kind_of, listed
from elinvar.text.chat.grammars.places import Place, SchemaError, TooLargeError
from elinvar.text.chat.grammars.regular import without
from elinvar.text.chat.grammars.schema_reader import SchemaReader

_MAX_FORMS = 256
_LOOK_DEPTH = 3
"""How far into two objects to look for what tells them apart."""


class Expander(Protocol):
    def branches(self, parts: Parts) -> list[Branch] | None: ...

    def fit(self, branches: list[Branch], part: Part) -> list[Branch]: ...


class Negation:
    def __init__(self, reader: SchemaReader, expander: Expander) -> None:
        self._reader = reader
        self._expander = expander
        self._open: list[Part] = []

    def settle(self, branch: Branch) -> list[Branch]:
        """Branches without `negations`, which obey those of this one."""
        if not branch.negations:
            return [branch]
        sites = (*branch.sites, branch.negations[-1].cause)
        return self._without_all([replace(branch, negations=(), sites=sites)], branch.negations)

    def _without_all(self, branches: list[Branch], parts: Parts) -> list[Branch]:
        for part in parts:
            branches = list(dict.fromkeys(left for each in branches for left in self._without(each, part)))
            if len(branches) > _MAX_FORMS:
                raise SchemaError(part.cause, "has choices that overlap in too many ways")
        return branches

    def _without(self, branch: Branch, part: Part) -> list[Branch]:
        self._reader.count(part.cause, 1)
        overlap = self._expander.fit([branch], Part(part.place, "wide"))
        if all(self.is_empty(each, _LOOK_DEPTH) for each in overlap):
            return [branch]
        if part in self._open:
            return []
        found: list[Branch] = []
        self._open.append(part)
        try:
            for name, keyword in self._reader.keywords(part).items():
                if keyword.kind in (None, branch.kind) and keyword.form.fits(part.place.schema[name]):
                    found += self._failing_or_none(branch, part, name)
        finally:
            self._open.pop()
        found = [each for each in found if not self.is_empty(each, 1)]
        # To add a property only so that it fails is a last resort.
        known = set(branch.keys)
        return [each for each in found if known.issuperset(each.required)] or found

    def _failing_or_none(self, branch: Branch, part: Part, name: str) -> list[Branch]:
        try:
            return list(self._failing(branch, part, name, part.place.schema[name]))
        except SchemaError as error:
            if isinstance(error, TooLargeError) or error.site == part.cause:
                raise
            return []

    def _failing(self, branch: Branch, part: Part, name: str, given: Any) -> Iterator[Branch]:
        """The ways in which a value of the branch can fail one keyword."""
        reader = self._reader
        match name:
            case "type" if branch.kind not in listed(given):
                if branch.kind != "number" or "integer" not in listed(given):
                    yield branch
                elif not branch.is_integer:
                    yield replace(branch, is_integer=False)
            case "enum" | "const":
                yield from self._other_than(branch, part, name, given if name == "enum" else [given])
            case "$ref":
                yield from self._without(branch, reader.target(part))
            case "allOf":
                for index in range(len(given)):
                    yield from self._without(branch, reader.child(part, name, index))
            case "anyOf" | "oneOf":
                options = tuple(reader.child(part, name, index) for index in range(len(given)))
                yield from self._without_all([branch], options)
            case "not":
                yield from self._fitting(branch, reader.child(part, name))
            case "if":
                condition = reader.child(part, name)
                if "then" in part.place.schema:
                    yield from self._without_all(
                        self._fitting(branch, condition), (reader.child(part, "then"),)
                    )
                if "else" in part.place.schema:
                    yield from self._without_all([branch], (condition, reader.child(part, "else")))
            case "minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum":
                if bound := reader.bound(part, name):
                    opposite = Bound(bound.value, not bound.is_exclusive)
                    yield branch.below(opposite) if name.endswith("inimum") else branch.above(opposite)
            case "multipleOf" if branch.values:
                yield replace(branch, values=tuple(v for v in branch.values if decimal(v) % decimal(given)))
            case "minLength" | "minItems" | "minProperties" if given:
                yield branch.counting(most=int(given) - 1)
            case "maxLength" | "maxItems" | "maxProperties":
                yield branch.counting(fewest=int(given) + 1)
            case "pattern":
                language = without(reader.language(part, name, given, is_wide=True))
                yield replace(branch, languages=(*branch.languages, language))
            case "items" | "prefixItems" if isinstance(given, list):
                for index, item in enumerate(reader.prefix(part)):
                    yield branch.counting(fewest=index + 1).with_extra(index, item)
            case "items" | "additionalItems":
                index = len(reader.prefix(part))
                yield branch.counting(fewest=index + 1).with_extra(index, reader.child(part, name))
            case "required":
                yield from (branch.with_extra(key, NEVER) for key in given if key not in branch.required)
            case "properties":
                yield from (
                    branch.requiring(key).with_extra(key, reader.child(part, name, key)) for key in given
                )
            case "additionalProperties":
                for key in branch.keys:
                    if reader.is_additional(part, key):
                        yield branch.requiring(key).with_extra(key, reader.child(part, name))
            case "dependencies" | "dependentRequired" | "dependentSchemas":
                for key, needed in given.items():
                    if isinstance(needed, list):
                        yield from self._failing(branch.requiring(key), part, "required", needed)
                    else:
                        yield from self._without(branch.requiring(key), reader.child(part, name, key))

    def _fitting(self, branch: Branch, part: Part) -> list[Branch]:
        fitted = self._expander.fit([branch], Part(part.place, "narrow"))
        return [settled for each in fitted for settled in self.settle(each)]

    def _other_than(self, branch: Branch, part: Part, name: str, values: list[Any]) -> list[Branch]:
        own = {index: value for index, value in enumerate(values) if kind_of(value) == branch.kind}
        if branch.kind not in ("array", "object"):
            return [replace(branch, excluded=(*branch.excluded, *own.values()))]
        return self._without_all(
            [branch], tuple(self._reader.constant(part, name, *each) for each in own.items())
        )

    def is_empty(self, branch: Branch, depth: int) -> bool:
        """Whether the branch surely has no value, by any validator's reading of its items and properties."""
        try:
            if not branch.tidied():
                return True
            if not depth or branch.kind not in ("array", "object"):
                return False
            if branch.kind == "object":
                children = (self._reader.member(branch, key) for key in branch.required)
            else:
                count = min(branch.fewest, self._reader.prefix_length(branch) + 1)
                children = (self._reader.item(branch, index) for index in range(count))
            return any(self._is_empty_value(parts, depth - 1) for parts in children)
        except TooLargeError:
            raise
        except SchemaError:
            return False

    def _is_empty_value(self, parts: Parts, depth: int) -> bool:
        # A schema and its own negation is the common case of two choices that share a property.
        negated = [part.place for part in parts if part.reading == "negated"]
        widened = [Part(part.place, "wide") for part in parts if part.reading != "negated"]
        if any(_are_equal(part.place, place) for part in widened for place in negated):
            return True
        branches = self._expander.branches(self._reader.parts(*widened))
        return branches is not None and all(self.is_empty(branch, depth) for branch in branches)


def _are_equal(one: Place, other: Place) -> bool:
    # To Python, 1 equals true.
    return one.base == other.base and one.schema == other.schema and repr(one.schema) == repr(other.schema)
