"""What the formats share in which a call is one JSON object: `{"name": ..., "arguments": {...}}`."""

import json
from collections.abc import Mapping
from functools import partial
from typing import Any

from elinvar.text.chat.formats.base import CallFormat, Emit, as_json
from elinvar.text.chat.grammars.value_grammar import ValueGrammar
from elinvar.text.chat.grammars.values import Value
from elinvar.text.chat.lark import LarkWriter
from elinvar.text.chat.reader import Reader, Waiting
from elinvar.text.chat.tools import Tool


class JsonCallFormat(CallFormat):
    arguments_key = "arguments"
    """The key that a constrained call uses. The parser takes "arguments" and "parameters" alike."""

    def write_call(self, name: str, arguments: Any) -> str:
        return as_json({"name": name, self.arguments_key: arguments})

    def parse_call(self, reader: Reader, tools: Mapping[str, Tool], emit: Emit) -> Waiting[bool]:
        """An object is a call, and streams, once it has a tool's name and its arguments begin."""
        name = None
        early_arguments = "{}"  # Those that came before the name.
        separator = "{"
        while (yield from reader.take(separator)):
            separator = ","
            key = _as_string((yield from reader.json_value()))
            if key is None or not (yield from reader.take(":")):
                return False
            is_arguments = key in ("arguments", "parameters")
            if is_arguments and name:
                emit("call", name)
                yield from reader.stream_json_value(partial(emit, "arguments"))
                yield from _skip_other_members(reader)
                return True
            if key == "name":
                name = _as_string((yield from reader.json_value()))
                if name not in tools:
                    return False
            elif self.marker_is_optional and key != "type":
                return False  # With no marker to go by, other JSON is an answer.
            elif is_arguments:
                early_arguments = yield from reader.json_value()
            else:
                yield from reader.json_value()
        if not (yield from reader.take("}")) or not name or self.marker_is_optional:
            return False
        reader.release()
        emit("call", name)
        emit("arguments", early_arguments)
        return True

    def call_grammar(self, lark: LarkWriter, tool: Tool, arguments: Value) -> str:
        head = f'{{"name": {as_json(tool.name)}, "{self.arguments_key}": '
        return f"{lark.spell(head)} {ValueGrammar(lark).value(arguments)} {lark.spell('}')}"


def _skip_other_members(reader: Reader) -> Waiting[None]:
    """Passes over the rest of a call's object. If its brace is missing, the words after it stay text."""
    while (yield from reader.take(",")):
        yield from reader.skip_space()
        if (yield from reader.peek()) != '"':
            break
        start = reader.mark()
        yield from reader.json_value()
        if (yield from reader.take(":")):
            yield from reader.stream_json_value(lambda text: None)
        elif (yield from reader.peek()):
            reader.rewind(start)
            return
    yield from reader.take("}")


def _as_string(json_text: str) -> str | None:
    try:
        return str(json.loads(json_text)) if json_text.startswith('"') else None
    except ValueError:
        return None
