"""What the formats share in which each argument stands between tags.

A string is written as it is and any other value as JSON, so only the schema tells them apart.
"""

import json
import re
from collections.abc import Mapping
from typing import Any, NoReturn

from elinvar.text.chat.formats.base import CallFormat, Emit, as_json, only_objects, stream_string
from elinvar.text.chat.formats.tagged_grammar import TaggedGrammar
from elinvar.text.chat.grammars.unquoted import PYTHON_CONSTANTS
from elinvar.text.chat.grammars.values import Value
from elinvar.text.chat.lark import LarkWriter, one_of
from elinvar.text.chat.parameter_types import allows_anything, has_type, parameter_types
from elinvar.text.chat.reader import Reader, Waiting
from elinvar.text.chat.tools import NAME_LETTERS, Schema, Tool

_ENDS_IN_JSON_STRING = re.compile(r'(?:[^"]|"(?:[^"\\\n]|\\.)*+")*+"(?:[^"\\\n]|\\.)*+')


class TaggedCallFormat(CallFormat):
    """A call is `before_name NAME after_name (before_key KEY after_key VALUE after_value)* after_call`.

    Each is a row of pieces. A value ends at the first of `after_value`, and a key at that of `after_key`.
    """

    before_name: tuple[str, ...] = ()
    after_name: tuple[str, ...] = ()
    before_key: tuple[str, ...]
    after_key: tuple[str, ...]
    after_value: tuple[str, ...]
    after_call: tuple[str, ...] = ()
    padding = ""
    """Stands on both sides of a value, and is no part of it."""

    @property
    def markers(self) -> list[str]:
        tags = (self.before_name, self.before_key, self.after_key, self.after_value, self.after_call)
        return super().markers + [piece for tag in tags for piece in tag]

    def write_call(self, name: str, arguments: Any) -> str:
        pieces = [*self.before_name, name, *self.after_name]
        for key, value in (arguments if isinstance(arguments, dict) else {"arguments": arguments}).items():
            text = self.padding + (value if isinstance(value, str) else as_json(value)) + self.padding
            pieces += [*self.before_key, key, *self.after_key, text, *self.after_value]
        return "".join([*pieces, *self.after_call])

    def parse_call(self, reader: Reader, tools: Mapping[str, Tool], emit: Emit) -> Waiting[bool]:
        if not (yield from reader.take(*self.before_name)):
            return False
        yield from reader.skip_space()
        name = yield from reader.run_of(NAME_LETTERS)
        if name not in tools or not (yield from self._name_ends(reader)):
            return False
        reader.release()
        emit("call", name)
        emit("arguments", "{")
        separator = ""
        while (yield from reader.take(*self.before_key)):
            key: list[str] = []
            yield from reader.verbatim_until(self.after_key[:1], key.append)
            if not (yield from reader.take(*self.after_key[1:])) or not (yield from reader.peek()):
                yield from reader.ends_within("".join(self.after_key[1:]))
                return True
            emit("arguments", f"{separator}{as_json(''.join(key))}: ")
            separator = ", "
            if not (yield from self._parse_value(reader, parameter_types(tools[name], "".join(key)), emit)):
                return True
        if not (yield from self._is_cut_off(reader)):
            emit("arguments", "}")
            yield from reader.take(*self.after_call)
        return True

    def call_grammar(self, lark: LarkWriter, tool: Tool, arguments: Value) -> str:
        grammar = TaggedGrammar(lark, self, tool)
        choices = [grammar.members(shape) for shape in only_objects(arguments).shapes]
        head = lark.spell(*self.before_name, tool.name, *self.after_name)
        return f"{head} {one_of(list(map(lark.rule, choices)))} {lark.spell(*self.after_call)}"

    @property
    def _closing(self) -> tuple[str, ...]:
        return self.after_call or self.last

    def _name_ends(self, reader: Reader) -> Waiting[bool]:
        """Whether what follows a tool's name makes it a call."""
        if "".join(self.after_name).strip():
            return (yield from reader.take(*self.after_name))
        return (yield from reader.sees(*self.before_key)) or (yield from reader.sees(*self._closing))

    def _is_cut_off(self, reader: Reader) -> Waiting[bool]:
        """Whether the reply ends where more arguments could have come. Their JSON then stays open."""
        if (yield from reader.sees(*self._closing)):
            return False
        yield from reader.skip_space()
        return (yield from reader.ends_within("".join(self.before_key), "".join(self._closing).strip()))

    def _parse_value(self, reader: Reader, allowed: list[Schema], emit: Emit) -> Waiting[bool]:
        """Returns whether the value had its end. One that can only be a string streams."""
        ends = (self.padding + self.after_value[0], self.after_value[0])
        yield from reader.take_exactly(self.padding)
        kinds = {branch["type"] for branch in allowed}
        if kinds == {"string"}:
            return (yield from stream_string(reader, ends, emit))
        is_json = (yield from reader.peek()) in ("[", "{") and not allows_anything(allowed)
        is_json = is_json and ("array" if (yield from reader.peek()) == "[" else "object") in kinds
        text = ""
        while True:
            texts: list[str] = []
            end = yield from reader.verbatim_until(ends, texts.append)
            part = "".join(texts)
            # A tag inside one of the JSON's strings is text.
            is_quoted = is_json and _ENDS_IN_JSON_STRING.fullmatch('"' * bool(text) + part + end)
            text += part
            if not end or not is_quoted:
                break
            text += end
        if end:
            emit("arguments", _typed(text, allowed))
        else:
            emit("arguments", text if is_json else _typed(text, allowed).removesuffix('"'))
        return bool(end)


def _typed(text: str, allowed: list[Schema]) -> str:
    """The JSON for a value's text. It is a string, unless it spells another value that is allowed."""
    spelled = PYTHON_CONSTANTS.get(text.strip(), text.strip())
    try:
        value = json.loads(spelled, parse_constant=_refuse)
    except (ValueError, RecursionError):
        return as_json(text)
    strings = [branch for branch in allowed if branch["type"] == "string"]
    if isinstance(value, str) or any(text in branch.get("enum", ()) for branch in strings):
        return as_json(text)
    fits = any(has_type(value, branch["type"]) and value in branch.get("enum", [value]) for branch in allowed)
    return spelled if fits or not strings else as_json(text)


def _refuse(constant: str) -> NoReturn:
    raise ValueError(constant)
