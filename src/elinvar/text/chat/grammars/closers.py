"""Keeps a string that has no escapes from holding the tag that closes it."""

from dataclasses import replace
from typing import NamedTuple

from elinvar.text.chat.grammars.regular import (
    ANY_TEXT,
    Either,
    Lexeme,
    Regular,
    Repeat,
    Text,
    all_parts,
    any_of,
    both,
    either,
    holding,
    probe,
    row,
    without,
)


class _Edges(NamedTuple):
    """How the texts of a language can meet their neighbours."""

    may_be_empty: bool = True
    may_end_with_first: bool = False
    """With the closer's first character."""
    may_start_with_second: bool = False


def without_closer(language: Regular, closer: str) -> Regular:
    """Raises `LanguageError` for a language that is too complex."""
    return _by_lexemes(language, closer) or both(language, without(holding(closer)))


def _by_lexemes(language: Regular, closer: str) -> Regular | None:
    """For rules that nest, whose intersection would take llguidance past its limits.

    No lexeme holds the closer, or ends two or more characters into it. None if that is not enough.
    """
    parts = all_parts(language)
    lexemes = [part for part in parts if isinstance(part, Lexeme)]
    if not lexemes:
        return None
    beginnings = any_of(closer[:length] for length in range(2, len(closer)))
    unsafe = either(holding(closer), row(ANY_TEXT, beginnings))
    rebuilt: dict[Regular, Regular] = {}
    edges: dict[Regular, _Edges] = {}
    for lexeme in lexemes:
        rebuilt[lexeme] = both(lexeme, without(unsafe)) if _overlap(lexeme, unsafe) else lexeme
        if probe(rebuilt[lexeme]).is_empty:
            return None
        edges[lexeme] = _Edges(
            probe(lexeme).holds(""),
            _overlap(lexeme, row(ANY_TEXT, Text(text=closer[0]))),
            _overlap(lexeme, row(Text(text=closer[1]), ANY_TEXT)),
        )
    for part in all_parts(language, set(lexemes)):
        if (found := _edges(part, [edges[each] for each in part.parts])) is None:
            return None
        edges[part] = found
        rebuilt[part] = replace(part, parts=tuple(rebuilt[each] for each in part.parts))
    return rebuilt[language]


def _overlap(one: Regular, other: Regular) -> bool:
    return not probe(both(one, other)).is_empty


def _edges(node: Regular, parts: list[_Edges]) -> _Edges | None:
    """None if the closer could begin across two of its parts."""
    if isinstance(node, Either):
        return _Edges(*map(any, zip(*parts, strict=True)))
    if isinstance(node, Repeat):
        parts = [parts[0]._replace(may_be_empty=parts[0].may_be_empty or not node.fewest)] * min(
            node.most or 2, 2
        )
    whole = _Edges()
    for part in parts:
        if whole.may_end_with_first and part.may_start_with_second:
            return None
        whole = _Edges(
            whole.may_be_empty and part.may_be_empty,
            part.may_end_with_first or (part.may_be_empty and whole.may_end_with_first),
            whole.may_start_with_second or (whole.may_be_empty and part.may_start_with_second),
        )
    return whole
