"""Finds the parts of a JSON schema: by their pointers, by references, and by the rules of its draft."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple
from urllib.parse import unquote, urldefrag, urljoin

_DRAFTS = {"draft-03": 3, "draft-04": 4, "draft-06": 6, "draft-07": 7, "2019-09": 2019}
_LATEST_DRAFT = 2020
_MAPS = ("properties", "patternProperties", "$defs", "definitions", "dependencies", "dependentSchemas")
_DATA = ("const", "enum", "default", "examples")


class Site(NamedTuple):
    """One keyword of one part of a schema."""

    pointer: str
    keyword: str


class SchemaError(Exception):
    """A keyword cannot be enforced."""

    def __init__(self, site: Site, problem: str) -> None:
        pointer = site.pointer if len(site.pointer) < 200 else "..." + site.pointer[-200:]
        super().__init__(f"{site.keyword} at {pointer} {problem}")
        self.site = site


class TooLargeError(SchemaError):
    """The whole schema takes too much work. The keyword is only where that showed."""


@dataclass(frozen=True, eq=False)
class Place:
    """A part of a schema, which nobody has checked."""

    schema: Any
    pointer: str
    base: str = ""
    """The URI that its references are relative to."""

    def site(self, keyword: str) -> Site:
        return Site(self.pointer, keyword)


class Document:
    """A whole schema. Each of its parts has one `Place`."""

    def __init__(self, schema: Any) -> None:
        declared = schema.get("$schema") if isinstance(schema, dict) else None
        found = re.search("|".join(_DRAFTS), declared) if isinstance(declared, str) else None
        self.draft = _DRAFTS[found[0]] if found else _LATEST_DRAFT
        self._places: dict[str, Place] = {}
        self.root = self._place(schema, "#", "")

    def child(self, place: Place, *steps: str | int) -> Place:
        for step in steps:
            escaped = str(step).replace("~", "~0").replace("/", "~1")
            place = self._place(place.schema[step], f"{place.pointer}/{escaped}", place.base)
        return place

    def target(self, place: Place) -> Place:
        """What the `$ref` of a place refers to. Nothing is fetched."""
        reference = place.schema["$ref"]
        try:
            uri, fragment = urldefrag(_joined(place.base, reference))
            if fragment and not fragment.startswith("/"):
                return self._named[f"{uri}#{fragment}"]
            found = self.root if uri == self.root.base else self._named[uri]
            for key in pointer_steps(fragment):
                found = self.child(found, int(key) if isinstance(found.schema, list) else key)
        except (LookupError, TypeError, ValueError, AttributeError):
            problem = f"refers to {str(reference)[:100]!r}, which is not within the schema"
            raise SchemaError(place.site("$ref"), problem) from None
        return found

    def _place(self, schema: Any, pointer: str, base: str) -> Place:
        if pointer not in self._places:
            self._places[pointer] = Place(schema, pointer, self._uri(schema, base).partition("#")[0])
        return self._places[pointer]

    def _uri(self, schema: Any, base: str) -> str:
        """The URI that a part gives itself, or else `base`."""
        if not isinstance(schema, dict) or (self.draft <= 7 and "$ref" in schema):
            return base
        own = schema.get("id" if self.draft <= 4 else "$id")
        try:
            return _joined(base, own) if isinstance(own, str) else base
        except ValueError:
            return base

    @cached_property
    def _named(self) -> dict[str, Place]:
        """By URI: the parts that have an id or an anchor."""
        named: dict[str, Place] = {}
        pending = [(self.root, "")]
        for place, outer_base in pending:
            steps: list[tuple[str | int, ...]] = []
            if isinstance(place.schema, list):
                steps = [(index,) for index in range(len(place.schema))]
            elif isinstance(place.schema, dict):
                named.setdefault(self._uri(place.schema, outer_base).removesuffix("#"), place)
                for key, value in place.schema.items():
                    if key in ("$anchor", "$dynamicAnchor"):
                        named.setdefault(f"{place.base}#{value}", place)
                    elif key in _MAPS and isinstance(value, dict):
                        steps += [(key, name) for name in value]
                    elif key not in _DATA and isinstance(value, dict | list):
                        steps.append((key,))
            pending += [(self.child(place, *each), place.base) for each in steps]
        return named


def pointer_steps(pointer: str) -> list[str]:
    return [step.replace("~1", "/").replace("~0", "~") for step in unquote(pointer).split("/")[1:]]


def _joined(base: str, reference: str) -> str:
    # `urljoin` drops a base whose scheme it does not know, such as urn.
    return base + reference if reference.startswith("#") else urljoin(base, reference)
