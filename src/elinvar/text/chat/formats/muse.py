"""The format of Muse Glimmer, whose messages go to `self`, to `user` or to a tool:

 to=self<|message|>...<|eom|><|start|>assistant to=weather<|message|><atem:function_calls>
<atem:invoke name="weather">
<atem:parameter name="city">Bern</atem:parameter>
</atem:invoke>
</atem:function_calls>
"""

from collections.abc import Mapping, Sequence
from typing import Any

from elinvar.errors import RequestError
from elinvar.text.chat.formats.base import Emit, ThinkingFormat
from elinvar.text.chat.formats.channels import MESSAGE, NEXT_MESSAGE, RECIPIENT, ChannelFormat, MessageKind
from elinvar.text.chat.formats.tagged import TaggedCallFormat
from elinvar.text.chat.grammars.values import Value
from elinvar.text.chat.lark import LarkWriter
from elinvar.text.chat.reader import Reader, Waiting
from elinvar.text.chat.tools import Tool

_KINDS: dict[str, MessageKind] = {"self": "thinking", "user": "text"}


class _ToSelf(ThinkingFormat):
    start_pieces = (" to=self", MESSAGE)
    end = "<|eom|>"


class _Invocations(TaggedCallFormat):
    """The text of a message to a tool."""

    marker = "<atem:function_calls>"
    first = ("\n",)
    between = ("\n",)
    last = ("\n", "</atem:function_calls>")
    before_name = ('<atem:invoke name="',)
    after_name = ('">', "\n")
    before_key = ('<atem:parameter name="',)
    after_key = ('">',)
    after_value = ("</atem:parameter>", "\n")
    after_call = ("</atem:invoke>",)

    def matches(self, template: str) -> bool:
        return self.marker in template


_INVOCATIONS = _Invocations()


class Muse(ChannelFormat):
    thinking = _ToSelf()
    answer_header = (" to=user", MESSAGE)
    preamble_header = answer_header
    between = (_ToSelf.end, *NEXT_MESSAGE)
    turn_ends = ("<|eot|>",)
    efforts = ("low", "medium", "high", "xhigh")

    def matches(self, template: str) -> bool:
        return _INVOCATIONS.matches(template) and "to=self" in template

    @property
    def markers(self) -> list[str]:
        return super().markers + _INVOCATIONS.markers

    def fit_messages(self, messages: list[dict[str, Any]], tools: Sequence[Tool]) -> list[dict[str, Any]]:
        if any(tool.name in _KINDS for tool in tools):
            raise RequestError("tools", "cannot be named self or user, whom this model writes to")
        return messages

    def kind_of(self, header: str) -> MessageKind:
        recipient = RECIPIENT.search(header)
        return _KINDS.get(recipient[1], "call") if recipient else "text"

    def write_call(self, name: str, arguments: Any) -> str:
        return f" to={name}{MESSAGE}{_INVOCATIONS.write_calls([{'name': name, 'arguments': arguments}])}"

    def parse_call(self, reader: Reader, tools: Mapping[str, Tool], emit: Emit) -> Waiting[bool]:
        yield from self.read_header(reader)
        has_marker = yield from reader.take(_INVOCATIONS.marker)
        return has_marker and (yield from _INVOCATIONS.parse_calls(reader, tools, emit))

    def call_grammar(self, lark: LarkWriter, tool: Tool, arguments: Value) -> str:
        opening = lark.spell(f" to={tool.name}", MESSAGE, _INVOCATIONS.marker, *_INVOCATIONS.first)
        call = _INVOCATIONS.call_grammar(lark, tool, arguments)
        return f"{opening} {call} {lark.spell(*_INVOCATIONS.last)}"
