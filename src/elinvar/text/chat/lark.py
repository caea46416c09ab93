"""Writes the parts of a reply's grammar, in llguidance's dialect of Lark."""

import json
from collections.abc import Mapping, Sequence
from functools import cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

TERMINALS = ("TEXT: /(?s:.*)/", r"GAP: /\n{1,2}/")
"""Every expression may use these."""

LIMITS = LLParserLimits(
    max_items_in_row=10_000, step_max_items=250_000, step_lexer_fuel=1_000_000, verbose_errors=False
)
"""Five times llguidance's own, which wide objects and nested rules reach in mid-answer."""


class Gap(str):
    """Newlines between markers, on which a format's models differ. A grammar allows up to two, or none."""


def one_of(expressions: Sequence[str]) -> str:
    return f"({' | '.join(expressions)})"


def literal(text: str) -> str:
    """A Lark string."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def problem_of(grammar: str) -> str:
    """Why llguidance refuses a grammar, or "". Some grammars crash it here."""
    return " ".join(LLMatcher.validate_grammar(grammar, limits=LIMITS).split())[:300]


def byte_matcher(grammar: str) -> LLMatcher:
    """A matcher whose tokens are bytes. To make one also shows whether the lexer is within its limits."""
    return LLMatcher(_bytes(), grammar, log_level=0, limits=LIMITS)


@cache
def _bytes() -> LLTokenizer:
    return LLTokenizer("byte")


class LarkWriter:
    """Its methods return expressions, and collect the rules that those refer to."""

    def __init__(self, control_ids: Mapping[str, int] | None = None, prefix: str = "") -> None:
        """The rules of writers with different prefixes can be joined."""
        self.rules: list[str] = []
        self._names: dict[str, str] = {}
        """By definition: the name of each terminal and shared rule."""
        self._control_ids = control_ids or {}
        self._prefix = prefix

    def is_control(self, text: str) -> bool:
        return text in self._control_ids

    def spell(self, *texts: str) -> str:
        """The texts in a row. One that is a control token must be that token."""
        return " ".join(map(self._spell, filter(_is_written, texts)))

    def rule(self, expression: str) -> str:
        """Names an expression, so that it can be used twice without growing the grammar."""
        name = self.declare()
        self.define(name, expression)
        return name

    def shared_rule(self, expression: str) -> str:
        if expression not in self._names:
            self._names[expression] = self.rule(expression)
        return self._names[expression]

    def declare(self) -> str:
        """The name of a rule that `define` gives later, so that it can refer to itself."""
        self.rules.append("")
        return f"r{self._prefix}_{len(self.rules) - 1}"

    def define(self, name: str, expression: str, parameter: str = "") -> None:
        self.rules[int(name.partition("_")[2])] = f"{name}{parameter}: {expression.strip() or literal('')}"

    def terminal(self, expression: str) -> str:
        """Names a regular expression, which is then one lexeme."""
        if expression not in self._names:
            self._names[expression] = f"T{self._prefix}_{len(self.rules)}"
            self.rules.append(f"{self._names[expression]}: {expression}")
        return self._names[expression]

    def is_terminal(self, expression: str) -> bool:
        return expression.isidentifier() and expression.isupper()

    def closed_text(self, text: str, padding: str, closer: str, may_end_unseen: bool = False) -> str:
        """A regular expression for text that does not hold `closer`, then `padding` and `closer`.

        They are one lexeme if they can be, since the lexer never gives back what it has read.
        `may_end_unseen` is as for `closer`.
        """
        choices = []
        if self.is_control(closer):
            choices.append(f"{self.terminal(f'{text} {literal(padding)}')} {self.spell(closer)}")
        if may_end_unseen or not choices:
            choices.append(self.terminal(f"{text} {literal(padding + closer)}"))
        return one_of(choices)

    def closer(self, padding: str, closer: str, may_end_unseen: bool) -> str:
        """The end of a value.

        Where an intersection can go no further, the lexer may not see that its lexeme has ended, and
        llguidance panics if a control token must come next. There the closer may also be plain text.
        """
        spelled = self.spell(padding, closer)
        return one_of([spelled, literal(padding + closer)]) if may_end_unseen else spelled

    def text_until(self, marker: str) -> str:
        """Any text, and then the marker, as its own token or in pieces: the parser cannot tell."""
        name = self.declare()
        self.define(name, f"TEXT {literal(marker)}", "[lazy]")
        return f"({name} | TEXT {self.spell(marker)})" if self.is_control(marker) else name

    def _spell(self, text: str) -> str:
        if isinstance(text, Gap):
            return "GAP?"
        return f"<[{self._control_ids[text]}]>" if self.is_control(text) else literal(text)


def _is_written(text: str) -> bool:
    return bool(text) or isinstance(text, Gap)
