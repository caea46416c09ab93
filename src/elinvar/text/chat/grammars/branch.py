"""What a schema allows of one kind of value, once its references and unions are resolved."""

import math
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import lru_cache
from typing import Any, Literal, NamedTuple, Self, TypeAlias

from elinvar.text.chat.grammars.keywords import KINDS
from elinvar.text.chat.grammars.places import Place, SchemaError, Site
from elinvar.text.chat.grammars.regular import (
    ANY_CHARACTER,
    LanguageError,
    Regular,
    any_of,
    both,
    probe,
    repeat,
    without,
)

Number: TypeAlias = int | float
ROOT = Site("#", "the schema")


class Part(NamedTuple):
    """A schema that a value must fit, or must not.

    Validators differ, and some keywords cannot be enforced. So `narrow` takes only values that surely
    fit, `wide` all that may, and `negated` only those that surely do not.
    """

    place: Place
    reading: Literal["narrow", "wide", "negated"]
    cause: Site = ROOT
    """Of a negation: the keyword that asks for it."""


Parts: TypeAlias = tuple[Part, ...]
"""All that one value must fit. Nothing, if it is free."""

NEVER = Part(Place(False, "#"), "narrow")


class Bound(NamedTuple):
    value: Number
    is_exclusive: bool


@dataclass(frozen=True)
class Branch:
    kind: str
    values: tuple[Any, ...] | None = None
    """Of a scalar: the only ones allowed."""
    excluded: tuple[Any, ...] = ()
    is_constant: bool = False
    """An array or an object from `const` or `enum`."""

    is_integer: bool | None = None
    low: Bound | None = None
    high: Bound | None = None
    step: Fraction | None = None

    fewest: int = 0
    """Characters, items or properties."""
    most: int | None = None

    languages: tuple[Regular, ...] = ()
    formats: tuple[str, ...] = ()

    rules: tuple[tuple[str, Part], ...] = ()
    """The keywords that constrain its items, properties or keys, each with the schema that has it."""
    extras: tuple[tuple[str | int, Part], ...] = ()
    """More that single items or properties must fit."""
    names: tuple[str, ...] = ()
    """The properties that a schema lists, in order."""
    required: tuple[str, ...] = ()
    is_unique: bool = False

    negations: Parts = ()
    """They come last, when all its properties are known."""
    sites: tuple[Site, ...] = field(default=(), compare=False)
    """The keywords that made it."""

    def site(self, *keywords: str) -> Site:
        """The last of these keywords that made it, or else the last of all."""
        named = [site for site in self.sites if site.keyword in keywords]
        return (named or self.sites or [ROOT])[-1]

    def error(self, problem: str, *keywords: str) -> SchemaError:
        return SchemaError(self.site(*keywords), problem)

    def counting(self, fewest: int = 0, most: int | None = None) -> Self:
        limits = [limit for limit in (self.most, most) if limit is not None]
        return replace(self, fewest=max(self.fewest, fewest), most=min(limits, default=None))

    def above(self, bound: Bound) -> Self:
        return replace(self, low=max(bound, self.low or bound))

    def below(self, bound: Bound) -> Self:
        tighter = min(bound, self.high or bound, key=lambda each: (each.value, not each.is_exclusive))
        return replace(self, high=tighter)

    def requiring(self, *names: str) -> Self:
        return replace(self, required=tuple(dict.fromkeys([*self.required, *names])))

    def listing(self, *names: str) -> Self:
        return replace(self, names=tuple(dict.fromkeys([*self.names, *names])))

    def with_extra(self, key: str | int, part: Part) -> Self:
        named = self.listing(key) if isinstance(key, str) else self
        return replace(named, extras=(*self.extras, (key, part)))

    @property
    def keys(self) -> tuple[str, ...]:
        """Of an object: all that have a name, in the order in which they are written."""
        return tuple(dict.fromkeys([*self.names, *self.required]))

    @property
    def is_free(self) -> bool:
        """Whether it allows every value of its kind, or every integer."""
        return self == Branch(self.kind, is_integer=self.is_integer or None)

    @property
    def language(self) -> Regular:
        """Of a string that has no `values`."""
        return _language(self.languages, self.fewest, self.most, self.excluded)

    @property
    def texts(self) -> Regular:
        """Of any string: its `values` if it has them, or else its `language`."""
        return any_of(self.values) if self.values else self.language

    def tidied(self) -> Self | None:
        """The branch with only those of its `values` that fit it, or None if it plainly allows nothing."""
        if self.most is not None and max(self.fewest, len(self.required)) > self.most:
            return None
        try:
            if self.values is not None:
                values = tuple(value for value in self.values if self._allows(value))
                return replace(self, values=values) if values else None
            if self.languages and probe(self.language).is_empty:
                return None
        except LanguageError as error:
            raise self.error(str(error), "pattern") from None
        return self if self._has_numbers() else None

    def multiples(self, step: Fraction) -> tuple[Fraction | None, Fraction | None]:
        """The least and the greatest multiple of `step` within its bounds."""
        least = greatest = None
        if self.low:
            ratio = exact(self.low.value, is_low=True) / step
            least = step * (math.floor(ratio) + 1 if self.low.is_exclusive else math.ceil(ratio))
        if self.high:
            ratio = exact(self.high.value, is_low=False) / step
            greatest = step * (math.ceil(ratio) - 1 if self.high.is_exclusive else math.floor(ratio))
        return least, greatest

    @property
    def grid(self) -> Fraction | None:
        """What each of its numbers is a multiple of."""
        return Fraction((self.step or 1).numerator) if self.is_integer else self.step

    def _has_numbers(self) -> bool:
        if not self.low or not self.high:
            return True
        if self.grid:
            least, greatest = self.multiples(self.grid)
            return least is None or greatest is None or least <= greatest
        is_closed = not self.low.is_exclusive and not self.high.is_exclusive
        return self.low.value < self.high.value or (is_closed and self.low.value == self.high.value)

    def _allows(self, value: Any) -> bool:
        if value in self.excluded:
            return False
        if self.kind == "string":
            has_length = self.fewest <= len(value) <= (len(value) if self.most is None else self.most)
            return has_length and all(probe(language).holds(value) for language in self.languages)
        if self.kind != "number":
            return True
        if self.low and (value < self.low.value or Bound(value, True) == self.low):
            return False
        if self.high and (value > self.high.value or Bound(value, True) == self.high):
            return False
        if self.step and decimal(value) % self.step:
            return False
        return self.is_integer in (None, value == int(value))


FREE = [Branch(kind, {"null": (None,), "boolean": (True, False)}.get(kind)) for kind in KINDS]
"""Together they allow every value."""


def decimal(number: Number) -> Fraction:
    """A number as it was written."""
    return Fraction(repr(number))


def exact(bound: Number, is_low: bool) -> Fraction:
    """A bound as it was written. A large float differs from that, and then the tighter of the two holds."""
    if abs(bound) < 2**53:
        return decimal(bound)
    return (max if is_low else min)(decimal(bound), Fraction(bound))


@lru_cache(1024)
def _language(
    languages: tuple[Regular, ...], fewest: int, most: int | None, excluded: tuple[str, ...]
) -> Regular:
    lengths = [repeat(ANY_CHARACTER, fewest, most)] if fewest or most is not None else []
    return both(*languages, *lengths, without(any_of(excluded)))
