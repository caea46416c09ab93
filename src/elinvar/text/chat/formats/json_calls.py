"""What the formats share in which a call is one JSON object: `{"name": ..., "arguments": {...}}`."""

import json
from collections.abc import Mapping
from functools import partial

from elinvar.text.chat.formats.base import CallFormat, Emit
from elinvar.text.chat.lark import LarkWriter
from elinvar.text.chat.reader import Reader, Waiting
from elinvar.text.chat.tools import Schema, Tool


class JsonCallFormat(CallFormat):
    arguments_key = "arguments"
    """The key that a constrained call uses. The parser takes "arguments" and "parameters" alike."""

    def parse_call(self, reader: Reader, tools: Mapping[str, Tool], emit: Emit) -> Waiting[bool]:
        """An object is a call, and streams, once it has a tool's name and its arguments begin."""
        name = None
        early_arguments = "{}"  # Those that came before the name.
        is_call = False
        separator = "{"
        while (yield from reader.take(separator)):
            separator = ","
            key = _as_string((yield from reader.json_value()))
            if key is None or not (yield from reader.take(":")):
                return is_call
            is_arguments = key in ("arguments", "parameters")
            if is_call:
                yield from reader.json_value()
            elif is_arguments and name:
                is_call = True
                emit("call", name)
                yield from reader.json_value(partial(emit, "arguments"))
            elif key == "name":
                name = _as_string((yield from reader.json_value()))
                if name not in tools:
                    return False
            elif self.marker_is_optional and key != "type":
                return False  # With no marker to go by, other JSON is an answer.
            elif is_arguments:
                early_arguments = yield from reader.json_value()
            else:
                yield from reader.json_value()
        is_closed = yield from reader.take("}")
        if is_closed and name and not is_call and not self.marker_is_optional:
            emit("call", name)
            emit("arguments", early_arguments)
            return True
        return is_call

    def call_grammar(self, lark: LarkWriter, name: str, schema: Schema) -> str:
        head = f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{self.arguments_key}": '
        return f"{lark.spell(head)} {lark.json_value(name, schema)} {lark.spell('}')}"


def _as_string(json_text: str) -> str | None:
    try:
        return str(json.loads(json_text)) if json_text.startswith('"') else None
    except ValueError:
        return None
