"""Regular languages of text, and their Lark terminals, for text as it is or inside a JSON string."""

import json
import re
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache

from llguidance import LLMatcher

from elinvar.text.chat.lark import TERMINALS, LarkWriter, byte_matcher, literal, one_of

_TRIAL_BYTES = (b"a", b"ab 1.")
_TRIAL_STEPS = 24
_NO_TEXT = "/[a&&b]/"


class LanguageError(Exception):
    """A regular expression or a grammar cannot be enforced. The message says what it has."""


@dataclass(frozen=True, eq=False)
class Regular:
    """A set of texts. Languages share their parts, so they are compared by identity."""

    parts: tuple["Regular", ...] = ()


class Row(Regular):
    """One text of each part, in order."""


class Lexeme(Row):
    """Its one part is a terminal of a grammar whose rules nest."""


class Either(Regular):
    pass


class Both(Regular):
    pass


class Without(Regular):
    """All texts but those of its one part."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Repeat(Regular):
    fewest: int
    most: int | None


@dataclass(frozen=True, eq=False, kw_only=True)
class Text(Regular):
    text: str


@dataclass(frozen=True, eq=False, kw_only=True)
class Character(Regular):
    choices: str
    """A class in brackets, in the syntax of Rust's regex."""
    ignores_case: bool = False


def row(*parts: Regular) -> Regular:
    kept = tuple(part for part in parts if part is not EMPTY)
    if NOTHING in kept:
        return NOTHING
    return EMPTY if not kept else kept[0] if len(kept) == 1 else Row(kept)


def either(*parts: Regular) -> Regular:
    kept = tuple(dict.fromkeys(part for part in parts if part is not NOTHING))
    return NOTHING if not kept else kept[0] if len(kept) == 1 else Either(kept)


def both(*parts: Regular) -> Regular:
    kept = tuple(dict.fromkeys(part for part in parts if part is not ANY_TEXT))
    if NOTHING in kept:
        return NOTHING
    return ANY_TEXT if not kept else kept[0] if len(kept) == 1 else Both(kept)


def without(part: Regular) -> Regular:
    return ANY_TEXT if part is NOTHING else NOTHING if part is ANY_TEXT else Without((part,))


def repeat(part: Regular, fewest: int = 0, most: int | None = None) -> Regular:
    if part is EMPTY or most == 0 or (part is NOTHING and not fewest):
        return EMPTY
    return NOTHING if part is NOTHING else Repeat((part,), fewest=fewest, most=most)


def any_of(texts: Iterable[str]) -> Regular:
    return either(*(Text(text=text) for text in texts))


def holding(text: str) -> Regular:
    return row(ANY_TEXT, Text(text=text), ANY_TEXT)


EMPTY: Regular = Text(text="")
NOTHING: Regular = Either()
ANY_CHARACTER = Character(choices=r"[\x00-\x{10FFFF}]")
ANY_TEXT = Repeat((ANY_CHARACTER,), fewest=0, most=None)


def has_intersection(language: Regular) -> bool:
    return any(isinstance(part, Both | Without) for part in all_parts(language))


def all_parts(language: Regular, known: Container[Regular] = ()) -> list[Regular]:
    """The language and its parts at any depth, each after its own, except those that are `known`."""
    found: dict[Regular, None] = {}
    pending = [language]
    while pending:
        last = pending[-1]
        if last in found or last in known:
            pending.pop()
        elif missing := [part for part in last.parts if part not in found and part not in known]:
            pending += reversed(missing)
        else:
            found[last] = None
    return list(found)


def counted(fewest: int, most: int | None) -> str:
    """Lark's suffix for a repetition."""
    return f"{{{fewest},{'' if most is None else most}}}"


class Speller:
    """Writes languages as terminals, for text as it is."""

    def __init__(self, lark: LarkWriter) -> None:
        self._lark = lark
        self._names: dict[Regular, str] = {}

    def terminal(self, language: Regular) -> str:
        for part in all_parts(language, self._names):
            self._names[part] = self._lark.terminal(self._expression(part))
        return self._names[language]

    def text(self, text: str) -> str:
        return literal(text)

    def character(self, choices: str, flags: str) -> str:
        return f"/{choices}/{flags}"

    def _expression(self, language: Regular) -> str:
        names = [self._names[part] for part in language.parts]
        match language:
            case Text():
                return self.text(language.text)
            case Character():
                return self.character(language.choices, "i" * language.ignores_case)
            case Repeat():
                return names[0] + counted(language.fewest, language.most)
            case Without():
                return f"{self.terminal(ANY_TEXT)} & ~{names[0]}"
            case Both():
                return " & ".join(names)
            case Row():
                return " ".join(names)
        return " | ".join(names) or _NO_TEXT


class EscapingSpeller(Speller):
    """For text between quotes, in which only what needs an escape has one."""

    def __init__(self, lark: LarkWriter, spellings: Mapping[str, str]) -> None:
        """`spellings` has an expression for each ASCII character that may need an escape."""
        super().__init__(lark)
        self._spellings = spellings
        self._special = "".join(rf"\x{ord(character):02X}" for character in spellings)

    def text(self, text: str) -> str:
        pieces = filter(None, re.split(f"([{self._special}])", text))
        return " ".join(self._spellings.get(piece) or literal(piece) for piece in pieces) or '""'

    def character(self, choices: str, flags: str) -> str:
        mask = _first_bytes(super().character(choices, flags))
        escapes = [spelling for special, spelling in self._spellings.items() if mask[ord(special)]]
        return " | ".join([f"/[{choices}&&[^{self._special}]]/{flags}", *escapes])


def unicode_escape(character: str) -> str:
    """A regular expression for a character's `\\u` escape in JSON, or its pair of them."""
    digits = character.encode("utf-16-be").hex()
    return "".join(rf"\\u(?i:{digits[start : start + 4]})" for start in range(0, len(digits), 4))


def _json_spelling(character: str) -> str:
    short = json.dumps(character)[1:-1]
    spellings = [literal(short)] if len(short) == 2 else []
    if character not in '"\\':
        spellings.append(f"/{unicode_escape(character)}/")
    return one_of(spellings)


JSON_SPELLINGS = {each: _json_spelling(each) for each in [*map(chr, range(0x20)), '"', "\\", "\x7f"]}


@lru_cache(1024)
def _first_bytes(expression: str) -> bytes:
    """Is not 0 at each byte that it allows. With two more choices, none is forced."""
    return _matcher(f'start: {expression} | "a" | "b"').compute_logit_bias()


class Probe:
    """Asks llguidance what a language holds. Raises `LanguageError` if it cannot tell."""

    def __init__(self, language: Regular) -> None:
        lark = LarkWriter()
        # It has a first byte to choose, even if its only text is empty.
        whole = f'start: WHOLE\nWHOLE: /[ab]/ {Speller(lark).terminal(language)} "!"'
        self._start = _matcher("\n".join([whole, *lark.rules, *TERMINALS]))
        self._start.compute_bitmask()
        problem = self._start.get_error()
        self.is_empty = problem.startswith("NoExtension")
        if problem and not self.is_empty:
            raise LanguageError("is too complex for llguidance")

    def holds(self, text: str) -> bool:
        if self.is_empty:
            return False
        matcher = self._start.deep_copy()
        return matcher.consume_tokens(list(f"a{text}!".encode())) and matcher.is_accepting()


@lru_cache(256)
def check_lexer(language: Regular) -> None:
    """Raises `LanguageError` if llguidance runs into its limits on the way through an intersection.

    After each byte it must show that the text can still be completed, which a long bound makes hard.
    """
    lark = LarkWriter()
    name = EscapingSpeller(lark, JSON_SPELLINGS).terminal(language)
    start = _matcher("\n".join([f'start: WHOLE\nWHOLE: {name} "\\""', *lark.rules]))
    for favourites in _TRIAL_BYTES:
        matcher = start.deep_copy()
        for step in range(_TRIAL_STEPS):
            mask = matcher.compute_logit_bias()
            if matcher.is_error():
                raise LanguageError("is too complex for llguidance, beside the string's other keywords")
            choices = (favourites[step % len(favourites)], *range(0x23, 0xF5), *range(0x22))
            if (byte := next((each for each in choices if mask[each]), None)) is None:
                break
            matcher.consume_token(byte)


@lru_cache(256)
def probe(language: Regular) -> Probe:
    return Probe(language)


def _matcher(grammar: str) -> LLMatcher:
    matcher = byte_matcher(grammar)
    if matcher.is_error():
        reason = re.search(r"error: (.*)", matcher.get_error())
        raise LanguageError(f"is invalid: {reason[1]}" if reason else "is too complex for llguidance")
    return matcher
