"""The calls of Mistral's newer models, with the name outside the JSON:

[TOOL_CALLS]weather[ARGS]{"city": "Bern"}[TOOL_CALLS]time[CALL_ID]a1b2c3d4e[ARGS]{}
"""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from elinvar.text.chat.formats.base import CallFormat, Emit, as_json
from elinvar.text.chat.formats.mistral import with_short_ids
from elinvar.text.chat.grammars.value_grammar import ValueGrammar
from elinvar.text.chat.grammars.values import Value
from elinvar.text.chat.lark import LarkWriter
from elinvar.text.chat.reader import Reader, Waiting
from elinvar.text.chat.tools import Tool

_ARGS = "[ARGS]"
_CALL_ID = "[CALL_ID]"
_WORD = re.compile(r"[^\s\[]*")


class MistralArgs(CallFormat):
    marker = "[TOOL_CALLS]"
    between = ("[TOOL_CALLS]",)

    def matches(self, template: str) -> bool:
        return _ARGS in template

    @property
    def markers(self) -> list[str]:
        return [self.marker, _ARGS, _CALL_ID]

    def fit_messages(self, messages: list[dict[str, Any]], tools: Sequence[Tool]) -> list[dict[str, Any]]:
        return [with_short_ids(message) for message in messages]

    def write_call(self, name: str, arguments: Any) -> str:
        return name + _ARGS + as_json(arguments)

    def parse_call(self, reader: Reader, tools: Mapping[str, Tool], emit: Emit) -> Waiting[bool]:
        yield from reader.skip_space()
        name = yield from reader.run_of(_WORD)
        if name not in tools:
            return False
        if (yield from reader.take(_CALL_ID)):  # The model's own id is not kept.
            yield from reader.skip_space()
            yield from reader.run_of(_WORD)
        if not (yield from reader.take(_ARGS)):
            return False
        emit("call", name)
        yield from reader.stream_json_value(partial(emit, "arguments"))
        return True

    def call_grammar(self, lark: LarkWriter, tool: Tool, arguments: Value) -> str:
        return f"{lark.spell(tool.name, _ARGS)} {ValueGrammar(lark).value(arguments)}"
