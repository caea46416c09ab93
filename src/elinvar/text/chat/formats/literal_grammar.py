"""The grammar of the values that `LiteralParser` reads.

A tuple, a constant or an object with rules for its keys is written as JSON, which the parser also reads.
"""

from collections.abc import Sequence

from elinvar.text.chat.formats.literals import KEY_LETTERS
from elinvar.text.chat.grammars.branch import Branch
from elinvar.text.chat.grammars.regular import ANY_TEXT, Regular, Speller
from elinvar.text.chat.grammars.unquoted import bare_keys, scalar_pattern
from elinvar.text.chat.grammars.value_grammar import ValueGrammar
from elinvar.text.chat.grammars.values import Shape, Value
from elinvar.text.chat.lark import LarkWriter, literal


class LiteralGrammar(ValueGrammar):
    """Keys have no quotes if they need none. A subclass says how strings are written."""

    colon = '":"'

    def __init__(self, lark: LarkWriter) -> None:
        super().__init__(lark)
        self.json = ValueGrammar(lark)
        self.unquoted = Speller(lark)

    def choices(self, value: Value) -> str:
        return super().choices(value) if all(map(self.can_write, value.shapes)) else self.json.value(value)

    def can_write(self, shape: Shape) -> bool:
        branch = shape.branch
        if branch.kind == "object" and (branch.fewest or branch.most is not None):
            return False
        has_free_keys = all(keys is ANY_TEXT for keys, _ in shape.others)
        return has_free_keys and not branch.is_constant and not shape.prefix

    def scalar(self, branch: Branch) -> str:
        pattern = scalar_pattern(branch)
        return self.lark.terminal(pattern) if pattern else super().scalar(branch)

    def key(self, key: str) -> str:
        can_be_bare = KEY_LETTERS.fullmatch(key) and key == key.strip() and key[:1] not in "\"'<"
        return literal(key) if can_be_bare else super().key(key)

    def other_key(self, keys: Regular, taken: Sequence[str]) -> str | None:
        language = bare_keys(keys, taken)
        return self.unquoted.terminal(language) if language else None
