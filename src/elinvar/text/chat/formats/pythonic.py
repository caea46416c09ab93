"""The calls of LFM2, as a list in Python:

<|tool_call_start|>[weather(city='Bern', days=2), time()]<|tool_call_end|>
"""

from collections.abc import Mapping, Sequence
from typing import Any

from elinvar.text.chat.formats.base import CallFormat, Emit, as_json, only_objects
from elinvar.text.chat.formats.literal_grammar import LiteralGrammar
from elinvar.text.chat.formats.literals import LiteralParser
from elinvar.text.chat.grammars.branch import Branch
from elinvar.text.chat.grammars.regular import EscapingSpeller, Regular
from elinvar.text.chat.grammars.unquoted import string_language
from elinvar.text.chat.grammars.values import Value
from elinvar.text.chat.lark import LarkWriter, literal, one_of
from elinvar.text.chat.reader import Reader, Waiting
from elinvar.text.chat.tools import NAME_LETTERS, Tool

_SPELLINGS = {
    "\\": literal("\\\\"),
    "'": literal("\\'"),
    "\n": r"/\n|\\n/",
    "\r": r"/\r|\\r/",
    "\t": r"/\t|\\t/",
}
"""Between single quotes."""


class Pythonic(CallFormat):
    marker = "<|tool_call_start|>"
    first = ("[",)
    between = (", ",)
    last: tuple[str, ...] = ("]", "<|tool_call_end|>")

    def matches(self, template: str) -> bool:
        return self.marker in template or "List of tools: " in template  # The first templates show no call.

    def write_call(self, name: str, arguments: Any) -> str:
        if not isinstance(arguments, dict):
            return f"{name}({as_json(arguments)})"
        members = (
            f"{key}={value if value is None or isinstance(value, bool) else as_json(value)}"
            for key, value in arguments.items()
        )
        return f"{name}({', '.join(members)})"

    def parse_call(self, reader: Reader, tools: Mapping[str, Tool], emit: Emit) -> Waiting[bool]:
        yield from reader.skip_space()
        name = yield from reader.run_of(NAME_LETTERS)
        if name not in tools or not (yield from reader.take("(")):
            return False
        emit("call", name)
        yield from LiteralParser(reader, emit).parse(")")
        return True

    def call_grammar(self, lark: LarkWriter, tool: Tool, arguments: Value) -> str:
        grammar = _KeywordArguments(lark, (_CustomText if tool.grammar else _PythonGrammar)(lark))
        choices = [lark.rule(grammar.members(shape, '"="')) for shape in only_objects(arguments).shapes]
        return f'{literal(tool.name + "(")} {one_of(choices)} ")"'


class BarePythonic(Pythonic):
    """The list without markers."""

    last = ("]",)


class _KeywordArguments(LiteralGrammar):
    """Only the call's own keys are bare."""

    def __init__(self, lark: LarkWriter, values: LiteralGrammar) -> None:
        super().__init__(lark)
        self._values = values

    def value(self, value: Value) -> str:
        return self._values.value(value)


class _PythonGrammar(LiteralGrammar):
    colon = "/: ?/"

    def key(self, key: str) -> str:
        return self.json.key(key)

    def other_key(self, keys: Regular, taken: Sequence[str]) -> str | None:
        bare = super().other_key(keys, taken)
        quote = literal('"')
        return bare and self.lark.terminal(f"{quote} {bare} {quote}")

    def string(self, branch: Branch) -> str:
        """In either kind of quotes. Those of JSON come with all its escapes."""
        if branch.values:
            texts = [text for value in branch.values for text in (as_json(value), repr(value))]
            return self.lark.terminal(one_of(list(map(literal, dict.fromkeys(texts)))))
        quote = literal("'")
        quoted = self.lark.terminal(f"{quote} ({self.single_quoted(branch)}) {quote}")
        return one_of([self.json.string(branch), quoted])

    def single_quoted(self, branch: Branch) -> str:
        if branch.is_free:
            return r"""/([^'\\]|\\[nrt'"\\])*/"""
        return self.unquoted.terminal(string_language(branch)) + r" & /[^'\\]*/"


class _CustomText(_PythonGrammar):
    def single_quoted(self, branch: Branch) -> str:
        """Such a text is often code, which needs quotes and backslashes."""
        return EscapingSpeller(self.lark, _SPELLINGS).terminal(branch.language)
