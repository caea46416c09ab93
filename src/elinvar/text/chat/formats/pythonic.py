"""The calls of LFM2, as a list in Python:

<|tool_call_start|>[weather(city='Bern', days=2), time()]<|tool_call_end|>
"""

from collections.abc import Mapping
from typing import Any

from elinvar.text.chat.formats.base import CallFormat, Emit, as_json
from elinvar.text.chat.formats.literal_grammar import LiteralGrammar
from elinvar.text.chat.formats.literals import LiteralParser
from elinvar.text.chat.lark import LarkWriter, literal, one_of
from elinvar.text.chat.reader import Reader, Waiting
from elinvar.text.chat.scalars import listed_strings, string_pattern
from elinvar.text.chat.schemas import SchemaError, branches
from elinvar.text.chat.tools import NAME_LETTERS, Schema, Tool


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

    def call_grammar(self, lark: LarkWriter, name: str, schema: Schema) -> str:
        grammar = _PythonGrammar(lark, schema)
        choices = []
        for branch in branches(schema, schema):
            if branch["type"] != "object":
                raise SchemaError("parameters that are no object")
            choices.append(lark.rule(grammar.members(branch, '"="', quoted=False)))
        return f'{literal(name + "(")} {one_of(choices)} ")"'


class BarePythonic(Pythonic):
    """The list without markers."""

    last = ("]",)


class _PythonGrammar(LiteralGrammar):
    quotes_nested_keys = True
    colon = "/: ?/"

    def string(self, branch: Schema) -> str:
        """In either kind of quotes. Those of JSON come with all its escapes."""
        if "enum" in branch:
            texts = [text for value in listed_strings(branch) for text in (as_json(value), repr(value))]
            return self.lark.terminal(one_of(list(map(literal, dict.fromkeys(texts)))))
        if len(branch) == 1:
            inside = r"""/([^'\\]|\\[nrt'"\\])*/"""
        else:
            inside = string_pattern(branch, "'") + r" & /[^'\\]*/"
        quote = literal("'")
        return one_of([self.json(branch), self.lark.terminal(f"{quote} ({inside}) {quote}")])
