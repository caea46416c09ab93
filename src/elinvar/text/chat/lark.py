"""Writes the parts of a reply's grammar, in llguidance's dialect of Lark."""

import json
from collections.abc import Sequence

from elinvar.text.chat.tools import Schema
from elinvar.text.tokenizer import Tokenizer

TERMINALS = ("TEXT: /(?s:.*)/", r"GAP: /\n{1,2}/")
"""Every expression may use these."""


class Gap(str):
    """Newlines between markers, on which a format's models differ. A grammar allows up to two, or none."""


def one_of(expressions: Sequence[str]) -> str:
    return f"({' | '.join(expressions)})"


def literal(text: str) -> str:
    """A Lark string."""
    return json.dumps(text, ensure_ascii=False)


class LarkWriter:
    """Its methods return expressions, and collect the rules and schemas that those refer to."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.rules: list[str] = []
        self.schemas: dict[str, Schema] = {}
        """By the name of its sub-grammar: each JSON schema."""
        self.has_terminals = False
        """Whether it has made terminals from a schema, which llguidance has yet to check."""
        self._names: dict[str, str] = {}
        """By definition: the name of each terminal and schema."""
        self._tokenizer = tokenizer

    def is_control(self, text: str) -> bool:
        return self._tokenizer.control_id(text) is not None

    def spell(self, *texts: str) -> str:
        """The texts in a row. One that is a control token must be that token."""
        return " ".join(map(self._spell, filter(_is_written, texts)))

    def rule(self, expression: str) -> str:
        """Names an expression, so that it can be used twice without growing the grammar."""
        name = self.declare()
        self.define(name, expression)
        return name

    def declare(self) -> str:
        """The name of a rule that `define` gives later, so that it can refer to itself."""
        self.rules.append("")
        return f"rule_{len(self.rules) - 1}"

    def define(self, name: str, expression: str) -> None:
        self.rules[int(name.removeprefix("rule_"))] = f"{name}: {expression or literal('')}"

    def terminal(self, expression: str) -> str:
        """Names a regular expression, which is then one lexeme."""
        self.has_terminals = True
        if expression not in self._names:
            self._names[expression] = f"TERMINAL_{len(self.rules)}"
            self.rules.append(f"{self._names[expression]}: {expression}")
        return self._names[expression]

    def closed_text(self, pattern: str, padding: str, closer: str) -> str:
        """Text that matches a regular expression and does not hold `closer`, then `padding` and `closer`.

        They are one lexeme if they can be, since the lexer never gives back what it has read.
        """
        text = f"(({pattern}) & ~(TEXT {literal(closer)} TEXT))"
        if self.is_control(closer):
            return f"{self.terminal(f'{text} {literal(padding)}')} {self.spell(closer)}"
        return self.terminal(f"{text} {literal(padding + closer)}")

    def other_key(self, taken: Sequence[str]) -> str:
        """A name for a property that a schema does not list."""
        name = "/[A-Za-z0-9_][A-Za-z0-9_.-]*/"
        return self.terminal(f"{name} & ~{one_of(list(map(literal, taken)))}" if taken else name)

    def members(self, listed: Sequence[tuple[str, bool]], other: str | None, separator: str) -> str:
        """An object's members: those `listed` in order, each required or not, and then any of `other`."""
        following = f"({separator} {other})*" if other else ""
        leading = f"({other} {following})?" if other else ""
        for expression, is_required in reversed(listed):
            member = self.rule(expression)
            rest = self.rule(following)
            following = f"({separator} {member}){'' if is_required else '?'} {rest}"
            leading = self.rule(f"{member} {rest}" + ("" if is_required else f" | {self.rule(leading)}"))
        return leading

    def text_until(self, marker: str) -> str:
        """Any text, and then the marker, as its own token or in pieces: the parser cannot tell."""
        name = f"until_{len(self.rules)}"
        self.rules.append(f"{name}[lazy]: TEXT {literal(marker)}")
        return f"({name} | TEXT {self.spell(marker)})" if self.is_control(marker) else name

    def json_value(self, schema: Schema) -> str:
        """JSON that fits `schema`."""
        definition = json.dumps(schema)
        if definition not in self._names:
            self._names[definition] = f"arguments_{len(self.schemas)}"
            self.schemas[self._names[definition]] = schema
        return f"@{self._names[definition]}"

    def _spell(self, text: str) -> str:
        if isinstance(text, Gap):
            return "GAP?"
        return f"<[{self._tokenizer.control_id(text)}]>" if self.is_control(text) else literal(text)


def _is_written(text: str) -> bool:
    return bool(text) or isinstance(text, Gap)
