"""Turns the schemas that one value must fit into branches, of which it must fit one."""

from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction
from typing import Any

from elinvar.text.chat.grammars.branch import FREE, NEVER, ROOT, Branch, Part, Parts, decimal
from elinvar.text.chat.grammars.keywords import UNSUPPORTED, Keyword, is_number, kind_of, listed
from elinvar.text.chat.grammars.negation import Negation
from elinvar.text.chat.grammars.places import SchemaError, Site, TooLargeError
from elinvar.text.chat.grammars.schema_reader import SchemaReader
from elinvar.text.chat.grammars.string_formats import FORMATS, format_language

_APPLICATORS = (
    *("$ref", "allOf", "anyOf", "oneOf", "not", "if"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
)
_MAX_BRANCHES = 16_384
# No context is this long, and llguidance counts in 32 bits.
_MAX_COUNT = 2**30


class Expansion:
    def __init__(self, reader: SchemaReader) -> None:
        self._reader = reader
        self.causes: dict[Parts, Site] = {}
        """For each value that has no branches, the keyword that took its last."""
        self._negation = Negation(reader, self)
        self._expanded: dict[Parts, list[Branch] | None] = {}
        self._references: list[Part] = []
        """Those being followed for the present value."""
        self._last_cause = ROOT

    def branches(self, parts: Parts) -> list[Branch] | None:
        """None if these parts are being expanded, as when a union looks into itself."""
        if parts not in self._expanded:
            self._expanded[parts] = None
            outer, self._references = self._references, []
            try:
                self._expanded[parts] = self._expand(parts)
            except SchemaError:
                del self._expanded[parts]
                raise
            finally:
                self._references = outer
        return self._expanded[parts]

    def fit(self, branches: list[Branch], part: Part) -> list[Branch]:
        """What is left of the branches, for values that also fit `part`."""
        schema = part.place.schema
        if part.reading == "negated":
            return [replace(branch, negations=(*branch.negations, part)) for branch in branches]
        if schema is False:
            return []
        if not isinstance(schema, dict | bool) and part.reading == "narrow" and self._reader.relaxed is None:
            raise SchemaError(part.place.site("the schema"), "must be an object, true or false")
        for name, keyword in self._reader.keywords(part).items():
            if not branches:
                break
            if name not in self._reader.keywords(part):  # It was relaxed along with an earlier one.
                continue
            try:
                branches = self._with_keyword(branches, part, name, keyword)
            except TooLargeError:
                raise
            except SchemaError as error:
                if part.reading == "narrow":
                    if error.site != part.place.site(name) or name in ("properties", "patternProperties"):
                        raise
                    self._reader.relax(error)
        return branches

    def _count(self, site: Site, steps: int, branches: int) -> None:
        self._reader.count(site, steps)
        if branches > _MAX_BRANCHES:
            raise SchemaError(site, f"gives one value more than {_MAX_BRANCHES} forms")

    def _expand(self, parts: Parts) -> list[Branch]:
        self._last_cause = parts[-1].place.site("the schema") if parts else ROOT
        branches = FREE
        for part in parts:
            branches = self.fit(branches, part)
        cause = self._last_cause
        found: list[Branch] = []
        for branch in branches:
            settled = self._negation.settle(branch)
            found += filter(None, map(Branch.tidied, settled))
            if branch.negations and not settled:
                cause = branch.negations[-1].cause
            elif constraints := [site for site in branch.sites if site.keyword not in ("type", "enum")]:
                cause = constraints[-1]
            self._count(cause, len(settled), len(found))
        self.causes[parts] = cause
        return list(dict.fromkeys(found))

    def _with_keyword(self, branches: list[Branch], part: Part, name: str, keyword: Keyword) -> list[Branch]:
        site = part.place.site(name)
        given = part.place.schema[name]
        concerned = [branch for branch in branches if keyword.kind in (None, branch.kind)]
        found = [branch for branch in branches if keyword.kind not in (None, branch.kind)]
        if not concerned:
            return branches
        if not keyword.form.fits(given):
            raise SchemaError(site, f"must be {keyword.form.words}, not {str(given)[:40]}")
        if name in _APPLICATORS:
            found += self._applied(concerned, part, name)
        else:
            for branch in concerned:
                found += self._constrained(replace(branch, sites=(*branch.sites, site)), part, name, given)
        self._count(site, len(branches), len(found))
        if not found and name not in ("$ref", "allOf"):
            self._last_cause = site
        return found

    def _applied(self, branches: list[Branch], part: Part, name: str) -> list[Branch]:
        """For the keywords that hold other schemas for the same value."""
        site = part.place.site(name)
        given = part.place.schema[name]

        def fitting(found: list[Branch], *steps: str | int) -> list[Branch]:
            return (
                self.fit(found, self._reader.child(part, *steps)) if steps[0] in part.place.schema else found
            )

        def failing(found: list[Branch], *steps: str | int) -> list[Branch]:
            negated = Part(self._reader.child(part, *steps).place, "negated", site)
            return self.fit(found, negated) if part.reading == "narrow" else found

        match name:
            case "$ref":
                return self._referred(branches, part)
            case "allOf":
                for index in range(len(given)):
                    branches = fitting(branches, name, index)
            case "anyOf":
                return [each for index in range(len(given)) for each in fitting(branches, name, index)]
            case "oneOf":
                return list(self._exactly_one(branches, part))
            case "not":
                return failing(branches, name)
            case "if" if "then" in part.place.schema or "else" in part.place.schema:
                # Long rows of conditions on one property are common, and only one of them can hold.
                holding = [each for each in fitting(branches, name) if not self._negation.is_empty(each, 1)]
                return fitting(holding, "then") + fitting(failing(branches, name), "else")
            case "dependencies" | "dependentRequired" | "dependentSchemas":
                for key, needed in given.items():
                    absent = [each.with_extra(key, NEVER) for each in branches if key not in each.required]
                    present = [each.requiring(key) for each in branches]
                    if isinstance(needed, list):
                        present = [each.requiring(*needed) for each in present]
                    else:
                        present = fitting(present, name, key)
                    branches = absent + [each for each in present if (key, NEVER) not in each.extras]
                    self._count(site, len(branches), len(branches))
        return branches

    def _referred(self, branches: list[Branch], part: Part) -> list[Branch]:
        if part in self._references:
            raise SchemaError(part.place.site("$ref"), "leads back to itself")
        self._references.append(part)
        try:
            return self.fit(branches, self._reader.target(part))
        finally:
            self._references.pop()

    def _exactly_one(self, branches: list[Branch], part: Part) -> Iterator[Branch]:
        site = part.place.site("oneOf")
        options = [
            self._reader.child(part, "oneOf", index) for index in range(len(part.place.schema["oneOf"]))
        ]
        is_enforced = part.reading == "narrow" and self._reader.relaxed is None
        # Long lists of constants, each with a title, are common. They need no comparison in pairs.
        rivals: dict[tuple[str, Any], list[Part]] = {}
        for option in options if is_enforced else ():
            for wide in self.fit(FREE, option._replace(reading="wide")):
                for value in wide.values or [...]:
                    rivals.setdefault((wide.kind, value), []).append(Part(option.place, "negated", site))
        for option in options:
            for branch in self.fit(branches, option):
                keys = [(branch.kind, value) for value in (..., *(branch.values or ()))]
                if branch.values is None:
                    keys = [key for key in rivals if key[0] == branch.kind]
                others = (each for key in keys for each in rivals.get(key, ()) if each.place != option.place)
                yield replace(branch, negations=(*branch.negations, *dict.fromkeys(others)))

    def _constrained(self, branch: Branch, part: Part, name: str, given: Any) -> list[Branch]:
        is_wide = part.reading == "wide"
        match name:
            case "type":
                return _typed(branch, listed(given))
            case "enum" | "const":
                return self._among(branch, part, name, given if name == "enum" else [given])
            case "minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum":
                if bound := self._reader.bound(part, name):
                    branch = branch.above(bound) if name.endswith("inimum") else branch.below(bound)
            case "multipleOf":
                branch = replace(branch, step=_common_multiple(decimal(given), branch.step))
            case "minLength" | "minItems" | "minProperties":
                if given > _MAX_COUNT:
                    raise SchemaError(part.place.site(name), "is too large")
                branch = branch.counting(fewest=int(given))
            case "maxLength" | "maxItems" | "maxProperties":
                branch = branch.counting(most=int(given) if given <= _MAX_COUNT else None)
            case "pattern":
                language = self._reader.language(part, name, given, is_wide)
                branch = replace(branch, languages=(*branch.languages, language))
            case "format":
                if isinstance(given, str) and given in FORMATS:
                    languages = (*branch.languages, format_language(given))
                    branch = replace(branch, languages=languages, formats=(*branch.formats, given))
            case "required":
                branch = branch.requiring(*given)
            case "uniqueItems":
                branch = replace(branch, is_unique=branch.is_unique or given)
            case _ if name in UNSUPPORTED:
                if not (name.startswith("unevaluated") and given in (True, {})):
                    raise SchemaError(part.place.site(name), "is not supported")
            case _:
                if name in ("properties", "additionalProperties"):
                    branch = branch.listing(*self._reader.listed(part, "properties"))
                if given is not True and given != {}:
                    branch = replace(branch, rules=(*branch.rules, (name, part)))
        return [branch]

    def _among(self, branch: Branch, part: Part, name: str, values: list[Any]) -> list[Branch]:
        own = {index: value for index, value in enumerate(values) if kind_of(value) == branch.kind}
        if branch.kind in ("array", "object"):
            constant = replace(branch, is_constant=True)
            schemas = (self._reader.constant(part, name, index, value) for index, value in own.items())
            return [each for schema in schemas for each in self.fit([constant], schema)]
        kept = dict.fromkeys(each for each in own.values() if branch.kind != "number" or is_number(each))
        if branch.values is not None:
            kept = dict.fromkeys(value for value in branch.values if value in kept)
        return [replace(branch, values=tuple(kept))] if kept else []


def _typed(branch: Branch, types: list[str]) -> list[Branch]:
    if branch.kind in types:
        return [branch]
    if branch.kind == "number" and "integer" in types and branch.is_integer is not False:
        return [replace(branch, is_integer=True)]
    return []


def _common_multiple(one: Fraction, other: Fraction | None) -> Fraction:
    return one * (other / one).numerator if other else one
