"""The thinking and the calls of Gemma 4:

<|channel>thought
...<channel|><|tool_call>call:weather{city:<|"|>Bern<|"|>,days:2}<tool_call|>
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from elinvar.text.chat.formats.base import CallFormat, Emit, ThinkingFormat, as_json, only_objects
from elinvar.text.chat.formats.literal_grammar import LiteralGrammar
from elinvar.text.chat.formats.literals import LiteralParser
from elinvar.text.chat.grammars.branch import Branch
from elinvar.text.chat.grammars.regular import NOTHING
from elinvar.text.chat.grammars.unquoted import may_end_unseen, text_before
from elinvar.text.chat.grammars.values import Shape, Value
from elinvar.text.chat.lark import LarkWriter, literal
from elinvar.text.chat.reader import Reader, Waiting
from elinvar.text.chat.rewrites import with_text_before_calls
from elinvar.text.chat.tools import NAME_LETTERS, Tool

_QUOTE = '<|"|>'


class Gemma4Thinking(ThinkingFormat):
    start_pieces = ("<|channel>", "thought")
    end = "<channel|>"


class Gemma4(CallFormat):
    marker = "<|tool_call>"
    between = ("<tool_call|>", "<|tool_call>")
    last = ("<tool_call|>",)
    turn_ends = ("<|tool_response>",)

    def matches(self, template: str) -> bool:
        return self.marker in template

    @property
    def markers(self) -> list[str]:
        return [*super().markers, _QUOTE]

    def fit_messages(self, messages: list[dict[str, Any]], tools: Sequence[Tool]) -> list[dict[str, Any]]:
        """Its templates would put a message's text after the results of its calls, and end the turn there."""
        return with_text_before_calls(messages)

    def write_call(self, name: str, arguments: Any) -> str:
        return (
            f"call:{name}{_written(arguments if isinstance(arguments, dict) else {'arguments': arguments})}"
        )

    def parse_call(self, reader: Reader, tools: Mapping[str, Tool], emit: Emit) -> Waiting[bool]:
        if not (yield from reader.take("call:")):
            return False
        name = yield from reader.run_of(NAME_LETTERS)
        if name not in tools or not (yield from reader.take("{")):
            return False
        emit("call", name)
        yield from LiteralParser(reader, emit, _QUOTE).parse("}")
        return True

    def call_grammar(self, lark: LarkWriter, tool: Tool, arguments: Value) -> str:
        return f"{literal('call:' + tool.name)} {_GemmaGrammar(lark).value(only_objects(arguments))}"


class _GemmaGrammar(LiteralGrammar):
    def members(self, shape: Shape, after_key: str) -> str:
        """The template sorts keys, in the tools and in calls."""
        ordered = sorted(shape.members, key=lambda member: member.key.lower())
        return super().members(replace(shape, members=ordered), after_key)

    def can_write(self, shape: Shape) -> bool:
        if shape.branch.kind == "string":
            return text_before(_QUOTE, shape.branch) is not None
        return super().can_write(shape)

    def string(self, branch: Branch) -> str:
        text = self.unquoted.terminal(text_before(_QUOTE, branch) or NOTHING)
        closed = self.lark.closed_text(text, "", _QUOTE, may_end_unseen(branch))
        return f"{self.lark.spell(_QUOTE)} {closed}"


def _written(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_written(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_written, value)) + "]"
    return _QUOTE + value + _QUOTE if isinstance(value, str) else as_json(value)
