"""Reads regular expressions, with their anchors and look-aheads, as regular languages.

A schema's pattern is checked by clients in JavaScript, Python or Rust, which differ on `.`, `\\d`, `\\w`,
`\\s` and `$`. Its narrow language has the texts that all three accept, and its wide one those that any does.
"""

import re
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from elinvar.text.chat.grammars.regular import (
    ANY_CHARACTER,
    ANY_TEXT,
    EMPTY,
    NOTHING,
    Character,
    Either,
    LanguageError,
    Regular,
    Repeat,
    Row,
    Text,
    both,
    either,
    repeat,
    row,
    without,
)

_SPACES = r"\t-\r\p{Z}"
_JAVASCRIPT = {"d": "0-9", "w": "0-9A-Za-z_", "s": _SPACES + r"\x{FEFF}", ".": r"^\n\r\x{2028}\x{2029}"}
_PYTHON = {"d": r"\d", "w": r"\p{L}\p{N}_", "s": _SPACES + r"\x1C-\x1F\x85", ".": r"^\n"}
_RUST = {"d": r"\d", "w": r"\w", "s": r"\s", ".": r"^\n"}
_CONTROLS = {"t": 9, "n": 10, "v": 11, "f": 12, "r": 13, "0": 0}

_QUANTIFIER = re.compile(r"[*+?]|\{([0-9]+)(,([0-9]*))?\}")
_GROUP = re.compile(r"\?(?:P?<[^=!>][^>]*>|(?P<ahead>[=!])|(?P<on>[imsux]*)(?:-(?P<off>[imsux]+))?[:)])")
_CODE = re.compile(r"[xu]\{([0-9A-Fa-f]+)\}|x([0-9A-Fa-f]{2})|u([0-9A-Fa-f]{4})|U([0-9A-Fa-f]{8})")
_SURROGATES = re.compile(r"u(d[89ab][0-9a-f]{2})\\u(d[c-f][0-9a-f]{2})", re.IGNORECASE)
_PROPERTY = re.compile(r"[pP](\{[\w=&. -]+\}|[A-Z])")
_POSIX_CLASS = re.compile(r"\[:\^?[a-z]+:\]")
_CLASS_PIECE = re.compile(r"\\.|\[\^?\]?|.", re.DOTALL)
_BLANK = re.compile(r"(\s|#.*)*")
_MAX_COUNT = 2**31 - 2
_MAX_REPEATED_ASSERTIONS = 64


class _Assertion(Regular):
    """It reads no text. `_continued` turns it into a language."""


class _Ahead(_Assertion):
    pass


class _NotAhead(_Assertion):
    pass


_START = _Assertion()


class _Rest(NamedTuple):
    """What may follow some point of a pattern."""

    at_start: Regular
    """If that point is the text's start."""
    later: Regular


@lru_cache(1024)
def search_language(pattern: str, is_wide: bool = False) -> Regular:
    """The texts in which a schema's pattern is found."""
    found = _continued(_Parser(pattern, "", is_wide).parse(), _Rest(ANY_TEXT, ANY_TEXT))
    if found.at_start is found.later:
        return row(ANY_TEXT, found.later)
    return either(found.at_start, row(ANY_CHARACTER, ANY_TEXT, found.later))


@lru_cache(1024)
def whole_language(pattern: str, flags: str = "") -> Regular:
    """The texts that a pattern in Rust's syntax matches from start to end."""
    return _continued(_RustParser(pattern, flags, is_wide=False).parse(), _Rest(EMPTY, EMPTY)).at_start


def _continued(node: Regular, rest: _Rest) -> _Rest:
    """What may follow the point before `node`, given what may follow it."""
    if not _has_assertion(node):
        later = row(node, rest.later)
        if rest.at_start is rest.later:
            return _Rest(later, later)
        some_text = both(node, row(ANY_CHARACTER, ANY_TEXT))
        return _Rest(either(row(both(node, EMPTY), rest.at_start), row(some_text, rest.later)), later)
    match node:
        case Row():
            for part in reversed(node.parts):
                rest = _continued(part, rest)
            return rest
        case Either():
            return _either([_continued(part, rest) for part in node.parts])
        case Repeat(most=int(most)) if most <= _MAX_REPEATED_ASSERTIONS:
            following = rest
            for count in reversed(range(most)):
                following = _continued(node.parts[0], following)
                if count >= node.fewest:
                    following = _either([following, rest])
            return following
        case Repeat():
            return _continued(_unrolled(node, rest), rest)
        case _Ahead() | _NotAhead():
            ahead = _continued(node.parts[0], _Rest(ANY_TEXT, ANY_TEXT))
            sign = without if isinstance(node, _NotAhead) else both
            later = both(rest.later, sign(ahead.later))
            if rest.at_start is rest.later and ahead.at_start is ahead.later:
                return _Rest(later, later)
            return _Rest(both(rest.at_start, sign(ahead.at_start)), later)
    if node is _START:
        return _Rest(rest.at_start, NOTHING)
    (end,) = node.parts
    later = end if rest.later is ANY_TEXT else both(end, rest.later)
    return _Rest(later if rest.at_start is rest.later else both(end, rest.at_start), later)


def _unrolled(node: Repeat, rest: _Rest) -> Regular:
    """A long repetition as one whose repeated part has no assertion."""
    (body,) = node.parts
    match body:
        case Row(parts=(_NotAhead(parts=(ahead,)), Character() as each)) if rest.later is EMPTY:
            # As in `^((?!ahead).)*$`.
            found = _continued(ahead, _Rest(ANY_TEXT, ANY_TEXT))
            if found.at_start is found.later:
                somewhere = row(ANY_TEXT, both(found.later, row(ANY_CHARACTER, ANY_TEXT)))
                return both(repeat(each, node.fewest, node.most), without(somewhere))
    if node.fewest > 1 or node.most is not None:
        raise LanguageError("repeats an anchor or a look-ahead")
    # Only the first time can be at the text's start, and only the last at its end.
    return row(repeat(body, node.fewest, 1), repeat(_without_anchors(body)), repeat(body, 0, 1))


def _without_anchors(node: Regular) -> Regular:
    if isinstance(node, _Ahead | _NotAhead):
        raise LanguageError("repeats a look-ahead")
    if isinstance(node, _Assertion):
        return NOTHING
    return replace(node, parts=tuple(map(_without_anchors, node.parts))) if _has_assertion(node) else node


def _either(choices: list[_Rest]) -> _Rest:
    later = either(*(choice.later for choice in choices))
    if all(choice.at_start is choice.later for choice in choices):
        return _Rest(later, later)
    return _Rest(either(*(choice.at_start for choice in choices)), later)


def _has_assertion(node: Regular) -> bool:
    return isinstance(node, _Assertion) or any(map(_has_assertion, node.parts))


class _Parser:
    dialects: tuple[dict[str, str], ...] = (_JAVASCRIPT, _PYTHON, _RUST)

    def __init__(self, pattern: str, flags: str, is_wide: bool) -> None:
        self._pattern = pattern
        self._at = 0
        self._flags = set(flags)
        self._is_wide = is_wide

    def parse(self) -> Regular:
        whole = self._choices()
        if self._at < len(self._pattern):
            raise LanguageError("closes a group that is not open")
        return whole

    def _choices(self) -> Regular:
        choices = [self._row()]
        while self._take("|"):
            choices.append(self._row())
        return either(*choices)

    def _row(self) -> Regular:
        parts: list[Regular] = []
        while self._skip_blanks() not in ("", "|", ")"):
            part = self._quantified(self._atom())
            if parts and isinstance(last := parts[-1], Text) and isinstance(part, Text):
                parts[-1] = Text(text=last.text + part.text)
            else:
                parts.append(part)
        return row(*parts)

    def _quantified(self, atom: Regular) -> Regular:
        while self._skip_blanks() and (found := self._match(_QUANTIFIER)):
            fewest = int(found[1] or found[0] == "+")
            most = int(found[3]) if found[3] else fewest if found[1] and not found[2] else None
            if found[0] == "?":
                most = 1
            if max(fewest, most or 0) > _MAX_COUNT or (most is not None and most < fewest):
                raise LanguageError(f"has the count {found[0][:40]}")
            if self._take("+"):
                raise LanguageError("has a possessive quantifier")
            self._take("?")
            atom = repeat(atom, fewest, most)
        return atom

    def _atom(self) -> Regular:
        if self._match(_QUANTIFIER) or self._take("{,"):
            raise LanguageError("has a quantifier that repeats nothing, or has no lower count")
        if self._take("\\A") or self._take("^"):
            return self._anchor(_START)
        if self._take("\\z") or self._take("\\Z") or self._take("$"):
            return self._anchor(_Assertion((repeat(Text(text="\n"), 0, 1) if self._is_wide else EMPTY,)))
        if self._take("("):
            return self._group()
        if self._take("["):
            return self._class()
        if self._take("."):
            return ANY_CHARACTER if "s" in self._flags else self._character(["."])
        if self._take("\\b") or self._take("\\B"):
            raise LanguageError("has a word boundary")
        member = self._member()
        if isinstance(member, int) and "i" not in self._flags and not 0xD800 <= member <= 0xDFFF:
            return Text(text=chr(member))
        return self._character([member if isinstance(member, str) else _range(member, member)])

    def _anchor(self, anchor: Regular) -> Regular:
        if "m" in self._flags and self._is_wide:
            raise LanguageError("has the anchors of lines")
        return anchor

    def _group(self) -> Regular:
        outer_flags, outer_width = self._flags, self._is_wide
        found = self._match(_GROUP)
        if not found and self._take("?"):
            is_behind = self._take("<=") or self._take("<!")
            raise LanguageError("has a look-behind" if is_behind else "has an unknown kind of group")
        ahead = found["ahead"] if found else None
        if found:
            self._flags = (self._flags | set(found["on"] or "")) - set(found["off"] or "")
            if found[0].endswith(")"):
                return EMPTY
        if ahead == "!":
            self._is_wide = not self._is_wide
        inner = self._choices()
        if not self._take(")"):
            raise LanguageError("has a group that is not closed")
        self._flags, self._is_wide = outer_flags, outer_width
        return inner if not ahead else _Ahead((inner,)) if ahead == "=" else _NotAhead((inner,))

    def _class(self) -> Regular:
        is_negated = self._take("^")
        if self._pattern.startswith("]", self._at):
            if is_negated and "]" not in self._pattern[self._at + 1 :].partition("[")[0]:
                self._at += 1
                return ANY_CHARACTER  # JavaScript's [^].
            raise LanguageError("has a class that begins with ], which validators read differently")
        members = []
        while not self._take("]"):
            if self._match(_POSIX_CLASS):
                raise LanguageError("has a POSIX class, which validators read differently")
            first = last = self._member()
            if isinstance(first, int) and not self._pattern.startswith("-]", self._at) and self._take("-"):
                last = self._member()
            if isinstance(first, str):
                members.append(first)
            elif isinstance(last, str):
                members += [_range(first, first), r"\-", last]
            else:
                members.append(_range(first, last))
        return self._character(members, is_negated)

    def _member(self) -> int | str:
        """A character's code, a letter such as `d` for its class, or a Unicode property."""
        is_escape = self._take("\\")
        if is_escape and (found := self._match(_SURROGATES)):
            return ord(bytes.fromhex(found[1] + found[2]).decode("utf-16-be"))
        if is_escape and (found := self._match(_CODE)):
            if (code := int("".join(found.groups("")), 16)) > 0x10FFFF:
                raise LanguageError(f"has the escape \\{found[0][:40]}")
            return code
        if is_escape and (found := self._match(_PROPERTY)):
            return "\\" + found[0]
        letter = self._pattern[self._at : self._at + 1]
        self._at += 1
        if not letter:
            raise LanguageError("ends within a class or an escape")
        if not (is_escape and letter.isascii() and letter.isalnum()):
            return ord(letter)
        if letter in "dwsDWS":
            return letter
        if letter in _CONTROLS and not (letter == "0" and self._pattern[self._at : self._at + 1].isdigit()):
            return _CONTROLS[letter]
        raise LanguageError(
            "has a back-reference" if letter in "123456789k" else f"has the escape \\{letter}"
        )

    def _character(self, members: list[str], is_negated: bool = False) -> Character:
        readings = dict.fromkeys(
            f"[{'^' * is_negated}{''.join(_in_dialect(member, dialect) for member in members)}]"
            for dialect in self.dialects
        )
        joined = ("" if self._is_wide else "&&").join(readings)
        return Character(choices=f"[{joined}]", ignores_case="i" in self._flags)

    def _skip_blanks(self) -> str:
        """Returns the next character."""
        if "x" in self._flags:
            self._match(_BLANK)
        return self._pattern[self._at : self._at + 1]

    def _take(self, text: str) -> bool:
        is_next = self._pattern.startswith(text, self._at)
        if is_next:
            self._at += len(text)
        return is_next

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self._pattern, self._at):
            self._at = found.end()
        return found


class _RustParser(_Parser):
    dialects = (_RUST,)

    def _class(self) -> Regular:
        """Classes may nest here, and need no translation."""
        self._at -= 1
        pieces = []
        depth = 0
        while found := self._match(_CLASS_PIECE):
            piece = found[0]
            pieces.append(_range(ord(piece[-1]), ord(piece[-1])) if piece[-1] in "/\n\r" else piece)
            depth += piece.startswith("[") - (piece == "]")
            if not depth:
                return replace(self._character([]), choices="".join(pieces))
        raise LanguageError("ends within a class or an escape")


def _in_dialect(member: str, dialect: dict[str, str]) -> str:
    if member.lower() not in dialect:
        return member
    return f"[{'^' * member.isupper()}{dialect[member.lower()]}]"


def _range(first: int, last: int) -> str:
    """A member of a class. Surrogates are no characters, so it leaves them out."""
    if first > last:
        raise LanguageError("has a range that runs backwards")
    first = 0xE000 if 0xD800 <= first <= 0xDFFF else first
    last = 0xD7FF if 0xD800 <= last <= 0xDFFF else last
    return rf"\x{{{first:X}}}-\x{{{last:X}}}" if first <= last else "[a&&b]"
