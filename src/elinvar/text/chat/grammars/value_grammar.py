"""The grammar of values in JSON. A subclass may write strings, keys and scalars otherwise."""

import json
from collections.abc import Sequence

from elinvar.text.chat.grammars.branch import Branch
from elinvar.text.chat.grammars.members import check_width, members_grammar, repeated
from elinvar.text.chat.grammars.numbers import number_grammar, number_text
from elinvar.text.chat.grammars.regular import (
    ANY_TEXT,
    JSON_SPELLINGS,
    EscapingSpeller,
    Regular,
    any_of,
    both,
    unicode_escape,
    without,
)
from elinvar.text.chat.grammars.values import MAX_UNIQUE_ITEMS, Shape, Value, unique_choices
from elinvar.text.chat.lark import LarkWriter, literal, one_of

COMMA = "/, ?/"
"""JSON stays on one line, since a model that may write any whitespace sometimes writes nothing else."""

_QUOTE = literal('"')
_HEX = "[0-9A-Fa-f]"
_ANY_KEY = (
    r'/"([^"\\\x00-\x1F\x7F]|\\["\\bfnrt]'
    rf"|\\u([0-9A-CEFa-cef]{_HEX}{{3}}|[Dd][0-7]{_HEX}{{2}}|[Dd][89ABab]{_HEX}{{2}}\\u[Dd][C-Fc-f]{_HEX}{{2}}))*"
    '"/'
)


class ValueGrammar:
    colon = "/: ?/"

    def __init__(self, lark: LarkWriter) -> None:
        self.lark = lark
        self._speller = EscapingSpeller(lark, JSON_SPELLINGS)
        self._rules: dict[Value, str] = {}
        self._pending: list[Value] = []

    def value(self, value: Value) -> str:
        """The name of a value's rule."""
        if value not in self._rules:
            self._rules[value] = self.lark.declare()
            self._pending.append(value)
            if len(self._pending) == 1:  # Only the outermost call works, however deep the values are.
                for each in self._pending:
                    check_width(each)
                    self.lark.define(self._rules[each], self.choices(each))
                self._pending.clear()
        return self._rules[value]

    def choices(self, value: Value) -> str:
        expressions = [self.shape(shape) for shape in value.shapes]
        lexemes = [each for each in expressions if self.lark.is_terminal(each)]
        if len(lexemes) > 1:
            expressions = [each for each in expressions if not self.lark.is_terminal(each)]
            expressions.append(self.lark.terminal(" | ".join(lexemes)))
        return " | ".join(expressions)

    def shape(self, shape: Shape) -> str:
        kind = shape.branch.kind
        if kind == "object":
            return f'"{{" {self.members(shape, self.colon)} "}}"'
        if kind == "array":
            return f'"[" {self._items(shape)} "]"'
        return self.string(shape.branch) if kind == "string" else self.scalar(shape.branch)

    def string(self, branch: Branch) -> str:
        return self._quoted(branch.texts)

    def scalar(self, branch: Branch) -> str:
        """A null, a boolean or a number."""
        if branch.values is None:
            return number_grammar(self.lark, branch)
        write = number_text if branch.kind == "number" else json.dumps
        return self.lark.terminal(" | ".join(literal(write(value)) for value in branch.values))

    def key(self, key: str) -> str:
        return literal(json.dumps(key, ensure_ascii=False))

    def other_key(self, keys: Regular, taken: Sequence[str]) -> str | None:
        """A key that no schema names, or None if none can be written. It is no other spelling of a name."""
        if keys is not ANY_TEXT or not taken:
            return self._quoted(both(keys, without(any_of(taken))))
        spellings = (" ".join([_QUOTE, *map(self._any_spelling, key), _QUOTE]) for key in taken)
        return self.lark.terminal(f"{_ANY_KEY} & ~{one_of(list(map(self.lark.terminal, spellings)))}")

    def members(self, shape: Shape, after_key: str) -> str:
        """An object's members, without its brackets."""
        listed = [
            (f"{self.key(key)} {after_key} {self.value(value)}", is_required)
            for key, value, is_required in shape.members
        ]
        keyed = [(self.other_key(keys, shape.branch.keys), value) for keys, value in shape.others]
        others = [f"{key} {after_key} {self.value(value)}" for key, value in keyed if key]
        return members_grammar(self.lark, shape.branch, listed, others, COMMA)

    def _quoted(self, language: Regular) -> str:
        return self.lark.terminal(f"{_QUOTE} {self._speller.terminal(language)} {_QUOTE}")

    def _any_spelling(self, character: str) -> str:
        return self.lark.terminal(f"{self._speller.text(character)} | /{unicode_escape(character)}/")

    def _items(self, shape: Shape) -> str:
        branch = shape.branch
        if branch.is_unique and (branch.most is None or branch.most > 1):
            return self._unique_items(shape)
        prefix = shape.prefix[: branch.most]
        following = ""
        if shape.rest and branch.most != len(prefix):
            item = self.value(shape.rest)
            if not prefix:
                prefix = [shape.rest]
            most = None if branch.most is None else branch.most - len(prefix)
            following = repeated(f"{COMMA} {item}", max(branch.fewest - len(prefix), 0), most)
        for index, value in reversed(list(enumerate(prefix))):
            items = self.lark.rule(f"{COMMA if index else ''} {self.value(value)} {following}")
            following = items if index < branch.fewest else f"{items}?"
        return following

    def _unique_items(self, shape: Shape) -> str:
        """Items from a short list of scalars, each at most once."""
        branch = shape.branch
        if not (scalars := unique_choices(shape)):
            problem = f"can be enforced only for items from an enum of up to {MAX_UNIQUE_ITEMS} scalars"
            raise branch.error(problem, "uniqueItems")
        if branch.fewest > len(scalars):
            raise branch.error("leaves fewer items than the array needs", "uniqueItems")
        items = [self.value(Value([Shape(Branch(kind, (value,)))])) for kind, value in scalars]
        most = min(len(items), branch.most or len(items))
        name = self.lark.declare()
        more = [
            f"{COMMA} {item} {name}::set_bit({bit}) %if and(bit_clear({bit}), bit_count_lt(_, {most}))"
            for bit, item in enumerate(items)
        ]
        self.lark.define(name, " | ".join([f'"" %if bit_count_ge(_, {branch.fewest})', *more]), "::_")
        first = [f"{item} {name}::{hex(1 << bit)}" for bit, item in enumerate(items)]
        return one_of(first) + ("" if branch.fewest else "?")
