"""Reads a schema's keywords: which of them count, and what they ask of items and properties."""

from collections.abc import Iterator
from typing import Any

from elinvar.text.chat.grammars.branch import Bound, Branch, Part, Parts
from elinvar.text.chat.grammars.keywords import KEYWORDS, UNSUPPORTED, Keyword, kind_of
from elinvar.text.chat.grammars.patterns import search_language
from elinvar.text.chat.grammars.places import Document, Place, SchemaError, Site, TooLargeError
from elinvar.text.chat.grammars.regular import LanguageError, Regular, probe

_MAX_STEPS = 300_000
_ALL = KEYWORDS | UNSUPPORTED
# To leave out the first would make the second stricter.
_LEFT_OUT_WITH = {
    "additionalProperties": ("properties", "patternProperties"),
    "items": ("prefixItems",),
    "additionalItems": ("items",),
}


class SchemaReader:
    def __init__(self, document: Document, relaxed: set[Site] | None) -> None:
        """`relaxed` has the keywords that are not enforced, and grows. It is None if all must be."""
        self.document = document
        self.relaxed = relaxed
        self._keywords: dict[tuple[Place, bool], dict[str, Keyword]] = {}
        self._constants: dict[str, Place] = {}
        self._steps = 0

    def keywords(self, part: Part) -> dict[str, Keyword]:
        """Those that constrain a value, in the schema's order."""
        key = (part.place, part.reading == "narrow")
        if key not in self._keywords:
            self._keywords[key] = dict(self._find_keywords(*key))
        return self._keywords[key]

    def child(self, part: Part, *steps: str | int) -> Part:
        return part._replace(place=self.document.child(part.place, *steps))

    def target(self, part: Part) -> Part:
        return part._replace(place=self.document.target(part.place))

    def constant(self, part: Part, keyword: str, index: int, value: list[Any] | dict[str, Any]) -> Part:
        """A schema that allows only this array or object."""
        pointer = f"{part.place.pointer}/{keyword}/~{index}"
        if pointer not in self._constants:
            schema: dict[str, Any] = {"type": kind_of(value)}
            if isinstance(value, list):
                schema["items"] = [{"enum": [item]} for item in value]
                schema |= {"minItems": len(value), "maxItems": len(value)}
            else:
                schema["properties"] = {key: {"enum": [item]} for key, item in value.items()}
                schema |= {"required": list(value), "additionalProperties": False}
            self._constants[pointer] = Place(schema, pointer)
        return part._replace(place=self._constants[pointer])

    def bound(self, part: Part, keyword: str) -> Bound | None:
        """In draft 4, an exclusive bound is a flag beside the bound itself."""
        schema = part.place.schema
        if isinstance(schema[keyword], bool):
            return None
        has_flag = schema.get("exclusive" + keyword.capitalize()) is True
        return Bound(schema[keyword], has_flag or keyword.startswith("exclusive"))

    def language(self, part: Part, keyword: str, pattern: str, is_wide: bool) -> Regular:
        try:
            language = search_language(pattern, is_wide)
            probe(language)
        except LanguageError as error:
            raise SchemaError(part.place.site(keyword), str(error)) from None
        return language

    def prefix_length(self, branch: Branch) -> int:
        """How many of an array's items may differ from the rest."""
        lengths = [len(self.prefix(part)) for _, part in branch.rules]
        return max([0, *lengths, *(int(index) + 1 for index, _ in branch.extras)])

    def prefix(self, part: Part) -> list[Part]:
        """The schemas that one part has for the first items."""
        for keyword in ("items", "prefixItems"):
            if keyword in self.keywords(part) and isinstance(schemas := part.place.schema[keyword], list):
                return [self.child(part, keyword, index) for index in range(len(schemas))]
        return []

    def item(self, branch: Branch, index: int) -> Parts:
        parts = []
        for keyword, part in branch.rules:
            given = part.place.schema[keyword]
            if isinstance(given, list):
                parts += [self.child(part, keyword, index)] if index < len(given) else []
            elif index >= len(self.prefix(part)):
                parts.append(self.child(part, keyword))
        return self.parts(*parts, *(part for key, part in branch.extras if key == index))

    def member(self, branch: Branch, key: str) -> Parts:
        parts = []
        for keyword, part in branch.rules:
            if keyword == "properties" and key in part.place.schema[keyword]:
                parts.append(self.child(part, keyword, key))
            elif keyword == "patternProperties":
                patterns = self._matching(part, key, is_wide=part.reading == "narrow")
                parts += [self.child(part, keyword, pattern) for pattern in patterns]
            elif keyword == "additionalProperties" and self.is_additional(part, key):
                parts.append(self.child(part, keyword))
        return self.parts(*parts, *(part for name, part in branch.extras if name == key))

    def is_additional(self, part: Part, key: str) -> bool:
        if key in self.listed(part, "properties"):
            return False
        return not self._matching(part, key, is_wide=part.reading != "narrow")

    def listed(self, part: Part, keyword: str) -> dict[str, Any]:
        """The `properties` or `patternProperties` of a part."""
        given = part.place.schema.get(keyword)
        return given if isinstance(given, dict) else {}

    def parts(self, *parts: Part) -> Parts:
        """In a normal form, so that values with the same schema share their rules."""
        resolved = dict.fromkeys(map(self._resolved, parts))
        return tuple(part for part in resolved if part.reading == "negated" or not self._is_free(part))

    def _is_free(self, part: Part) -> bool:
        return part.place.schema is True or (isinstance(part.place.schema, dict) and not self.keywords(part))

    def _resolved(self, part: Part) -> Part:
        """What a part refers to, if that is all that it does."""
        passed = set()
        while part not in passed and list(self.keywords(part)) == ["$ref"]:
            passed.add(part)
            try:
                part = self.target(part)
            except SchemaError:
                break
        return part

    def _matching(self, part: Part, key: str, is_wide: bool) -> list[str]:
        return [
            pattern
            for pattern in self.listed(part, "patternProperties")
            if probe(self.language(part, "patternProperties", pattern, is_wide)).holds(key)
        ]

    def count(self, site: Site, steps: int) -> None:
        """Bounds the work for one schema. References and unions can make a small one stand for very much."""
        self._steps += steps
        if self._steps > _MAX_STEPS:
            raise TooLargeError(site, "makes the schema too large")

    def relax(self, error: SchemaError) -> None:
        """Leaves out the keyword that an error blames, or raises the error."""
        if self.relaxed is None or error.site in self.relaxed:
            raise error
        self.relaxed.add(error.site)
        self._keywords.clear()

    def _find_keywords(self, place: Place, is_narrow: bool) -> Iterator[tuple[str, Keyword]]:
        schema = place.schema if isinstance(place.schema, dict) else {}
        draft = self.document.draft
        for name in schema:
            if not (keyword := _ALL.get(name)):
                continue
            is_known = keyword.first_draft <= draft <= keyword.last_draft
            is_hidden = draft <= 7 and "$ref" in schema and name != "$ref"
            if not (is_known or keyword.is_always_obeyed) or (not is_narrow and (is_hidden or not is_known)):
                continue
            if name == "additionalItems" and not isinstance(schema.get("items"), list):
                continue
            causes = (name, *_LEFT_OUT_WITH.get(name, ()))
            if not (is_narrow and self.relaxed and not self.relaxed.isdisjoint(map(place.site, causes))):
                yield name, keyword
