"""Harmony, the format of gpt-oss. A reply thinks, and then answers or makes one call:

<|channel|>analysis<|message|>...<|end|><|start|>assistant<|channel|>final<|message|>...
<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "Bern"}
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from elinvar.text.chat.formats.base import Emit, ThinkingFormat, as_json
from elinvar.text.chat.formats.channels import MESSAGE, NEXT_MESSAGE, RECIPIENT, ChannelFormat, MessageKind
from elinvar.text.chat.grammars.value_grammar import ValueGrammar
from elinvar.text.chat.grammars.values import Value
from elinvar.text.chat.lark import LarkWriter
from elinvar.text.chat.reader import Reader, Waiting
from elinvar.text.chat.rewrites import with_one_call_each
from elinvar.text.chat.tools import Tool

_CHANNEL = "<|channel|>"
_CONSTRAIN = "<|constrain|>"


class _Analysis(ThinkingFormat):
    start_pieces = (_CHANNEL, "analysis", MESSAGE)
    end = "<|end|>"


class Harmony(ChannelFormat):
    thinking = _Analysis()
    answer_header = (_CHANNEL, "final", MESSAGE)
    preamble_header = (_CHANNEL, "commentary", MESSAGE)
    between = (_Analysis.end, *NEXT_MESSAGE)
    turn_ends = ("<|call|>", "<|return|>")
    efforts = ("low", "medium", "high")

    def matches(self, template: str) -> bool:
        return _CHANNEL in template and MESSAGE in template

    @property
    def markers(self) -> list[str]:
        return [*super().markers, _CONSTRAIN]

    def fit_messages(self, messages: list[dict[str, Any]], tools: Sequence[Tool]) -> list[dict[str, Any]]:
        """Its template shows one call of a message, and names each result after the last call."""
        return list(map(_with_text_as_thinking, with_one_call_each(messages)))

    def kind_of(self, header: str) -> MessageKind:
        if RECIPIENT.search(header):
            return "call"
        return "thinking" if _CHANNEL + "analysis" in header else "text"

    def write_call(self, name: str, arguments: Any) -> str:
        return f" to=functions.{name}{_CHANNEL}commentary json{MESSAGE}{as_json(arguments)}"

    def parse_call(self, reader: Reader, tools: Mapping[str, Tool], emit: Emit) -> Waiting[bool]:
        recipient = RECIPIENT.search((yield from self.read_header(reader)) or "")
        name = recipient[1].removeprefix("functions.") if recipient else ""
        if name not in tools:
            return False
        emit("call", name)
        yield from reader.stream_json_value(partial(emit, "arguments"))
        return True

    def call_grammar(self, lark: LarkWriter, tool: Tool, arguments: Value) -> str:
        """The model names the tool after the channel, and the template before it."""
        recipient = f" to=functions.{tool.name}"
        after = lark.spell(_CHANNEL, "commentary" + recipient)
        before = lark.spell(recipient, _CHANNEL, "commentary")
        content_type = f'(" " {lark.spell(_CONSTRAIN)}? "json")?'
        header = f"({after} | {before}) {content_type} {lark.spell(MESSAGE)}"
        return f"{header} {ValueGrammar(lark).value(arguments)}"

    def calls_grammar(self, lark: LarkWriter, calls: Sequence[str], parallel: bool, after_prose: bool) -> str:
        """The model's turn ends with its first call."""
        return super().calls_grammar(lark, calls, parallel=False, after_prose=after_prose)


def _with_text_as_thinking(message: dict[str, Any]) -> dict[str, Any]:
    """The template refuses a call with both, and writes either as thinking."""
    if "tool_calls" not in message or not message.get("thinking") or not message["content"]:
        return message
    return message | {"thinking": f"{message['thinking']}\n\n{message['content']}", "content": ""}
