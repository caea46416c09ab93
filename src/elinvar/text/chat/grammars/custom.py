"""The texts that a custom tool's grammar allows, as one regular language.

One lexeme can be escaped for any format of calls. Several cannot: llguidance's lexer gives nothing back, so
a line that may go on with `\\"` could never end with `\\n`. The price is a limit on how deep rules nest.
"""

import json
from dataclasses import replace

from elinvar.text.chat.grammars.lark_parser import LarkParser, Name, Token
from elinvar.text.chat.grammars.patterns import whole_language
from elinvar.text.chat.grammars.regular import (
    EMPTY,
    NOTHING,
    Either,
    LanguageError,
    Lexeme,
    Regular,
    Repeat,
    Row,
    Without,
    all_parts,
    either,
    probe,
    repeat,
    row,
)
from elinvar.text.chat.lark import problem_of
from elinvar.text.chat.tools import TextGrammar

MAX_NESTING = 32


def text_language(grammar: TextGrammar) -> Regular:
    """Raises `LanguageError` for a grammar that is invalid, or cannot be enforced."""
    try:
        if grammar.syntax == "regex":
            language = whole_language(grammar.definition)
        elif problem := problem_of(json.dumps({"grammars": [{"lark_grammar": grammar.definition}]})):
            raise LanguageError(f"is invalid or not supported: {problem}")
        else:
            language = _Unroller(LarkParser(grammar.definition)).language()
    except RecursionError:
        raise LanguageError("has too many levels") from None
    if probe(language).is_empty:
        raise LanguageError("allows no text")
    return language


class _Unroller:
    """Turns recursion at a rule's start or end into repetition, and unrolls the rest."""

    def __init__(self, grammar: LarkParser) -> None:
        self._definitions = dict(grammar.definitions)
        self._languages: dict[tuple[str, int], Regular] = {}
        self._splits: dict[tuple[str, str, int], tuple[Regular, Regular]] = {}
        self._lexemes: dict[Regular, Regular] = {}
        self._order: dict[str, int] = {}
        """Rules, each after those that it refers to. One that refers to a later one nests a level."""
        self._visit("start", set())
        for name in self._order:
            self._definitions[name] = self._without_end_recursion(name)
        self._has_nesting = any(
            self._nests(name, other) for name in self._order for other in _names(self._definitions[name])
        )
        ignored = (self._resolved(each, "IGNORED", 0) for each in grammar.ignored)
        self._gap: Regular = repeat(either(*map(self._marked, ignored)))

    def language(self) -> Regular:
        deepest = MAX_NESTING if self._has_nesting else 0
        for depth in range(deepest + 1):
            for name in self._order:
                self._languages[name, depth] = self._resolved(self._definitions[name], name, depth)
        return row(self._languages["start", deepest], self._gap)

    def _marked(self, terminal: Regular) -> Regular:
        return Lexeme((terminal,)) if self._has_nesting else terminal

    def _visit(self, name: str, seen: set[str]) -> None:
        seen.add(name)
        for other in _names(self._definitions[name]):
            if other not in seen and not other.isupper():
                self._visit(other, seen)
        self._order[name] = len(self._order)

    def _nests(self, name: str, other: str) -> bool:
        return self._order.get(other, -1) >= self._order[name]

    def _resolved(self, node: Regular, owner: str, depth: int) -> Regular:
        """The language of a part of the definition of `owner`, whose rules may nest `depth` more levels."""
        is_lexeme = isinstance(node, Token | Without) or (isinstance(node, Name) and node.name.isupper())
        if is_lexeme and not owner.isupper():
            if node not in self._lexemes:
                self._lexemes[node] = row(self._gap, self._marked(self._resolved(node, "TERMINAL", 0)))
            return self._lexemes[node]
        if isinstance(node, Token):
            return node.language
        if not isinstance(node, Name):
            parts = [self._resolved(part, owner, depth) for part in node.parts]
            if isinstance(node, Repeat):
                return repeat(parts[0], node.fewest, node.most)
            if isinstance(node, Row | Either):
                return row(*parts) if isinstance(node, Row) else either(*parts)
            return replace(node, parts=tuple(parts)) if parts else node
        if not node.name.isupper():
            return self._languages.get((node.name, depth - self._nests(owner, node.name)), NOTHING)
        if (node.name, 0) not in self._languages:
            self._languages[node.name, 0] = self._resolved(self._definitions[node.name], node.name, 0)
        return self._languages[node.name, 0]

    def _without_end_recursion(self, name: str) -> Regular:
        """`a: p a | a s | a i a | b` becomes `a: p* b (s | i p* b)*`."""
        tails, others = self._split(self._definitions[name], name, 0)
        prefixes, bases = self._split(others, name, -1)
        infixes, suffixes = self._split(tails, name, -1)
        operand = row(repeat(prefixes), bases)
        return row(operand, repeat(either(suffixes, row(infixes, operand))))

    def _split(self, node: Regular, name: str, end: int) -> tuple[Regular, Regular]:
        """What stands beside the rule `name` at one `end` of a node, and the node's other texts."""
        if isinstance(node, Name) and node.name == name:
            return EMPTY, NOTHING
        beside, others = NOTHING, node
        if isinstance(node, Name) and not node.name.isupper() and self._order[node.name] < self._order[name]:
            beside, others = self._split_earlier(node.name, name, end)
        elif isinstance(node, Either):
            halves = [self._split(part, name, end) for part in node.parts]
            beside, others = either(*(half[0] for half in halves)), either(*(half[1] for half in halves))
        elif isinstance(node, Row):
            halves = [self._split(node.parts[end], name, end)]
            beside, others = (row(*node.parts[:-1], h) if end else row(h, *node.parts[1:]) for h in halves[0])
        elif isinstance(node, Repeat) and (node.fewest, node.most) == (0, 1):
            beside, others = self._split(either(node.parts[0], EMPTY), name, end)
        return (NOTHING, node) if beside is NOTHING else (beside, others)

    def _split_earlier(self, rule: str, name: str, end: int) -> tuple[Regular, Regular]:
        key = (rule, name, end)
        if key not in self._splits:
            self._splits[key] = (NOTHING, NOTHING)
            self._splits[key] = self._split(self._definitions[rule], name, end)
        return self._splits[key]


def _names(node: Regular) -> list[str]:
    """The names that a part of a definition refers to."""
    return [each.name for each in all_parts(node) if isinstance(each, Name)]
