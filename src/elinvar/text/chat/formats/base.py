"""What a format of tool calls, and one of thinking, must provide."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, TypeAlias

from elinvar.text.chat.grammars.members import check_width
from elinvar.text.chat.grammars.values import Value
from elinvar.text.chat.lark import LarkWriter
from elinvar.text.chat.messages import thinking_of
from elinvar.text.chat.reader import Reader, Waiting
from elinvar.text.chat.tools import Tool

PieceKind: TypeAlias = Literal["thinking", "text", "call", "arguments"]
Emit: TypeAlias = Callable[[PieceKind, str], None]
"""Takes what a parser finds. A "call" is a tool's whole name, and its "arguments" are JSON text."""


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def stream_string(reader: Reader, ends: Sequence[str], emit: Emit) -> Waiting[bool]:
    """Emits the text before one of `ends` as a JSON string, and returns whether there was an end."""
    emit("arguments", '"')
    if not (yield from reader.verbatim_until(ends, lambda text: emit("arguments", as_json(text)[1:-1]))):
        return False
    emit("arguments", '"')
    return True


def only_objects(arguments: Value) -> Value:
    """For a format that writes each argument by its name."""
    if objects := [shape for shape in arguments.shapes if shape.branch.kind == "object"]:
        check_width(arguments)
        return Value(objects)
    raise arguments.shapes[0].branch.error("must allow an object, in this model's format for calls", "type")


class CallFormat(ABC):
    """A way to write tool calls, as `marker first call (between call)* last`.

    A subclass gives those literals, and writes, parses and constrains one call. It keeps no state.
    """

    marker: str
    first: tuple[str, ...] = ()
    between: tuple[str, ...] = ()
    last: tuple[str, ...] = ()
    marker_is_optional = False
    """If so, calls can only open a reply."""
    template_takes_tools = True
    """Whether the template describes the tools itself, from its `tools` variable."""
    reply_lead: tuple[str, ...] = ()
    """What its models may write before all else."""
    turn_ends: tuple[str, ...] = ()
    """Tokens with which a model hands its calls over. They end a reply, whatever the configuration says."""

    @abstractmethod
    def matches(self, template: str) -> bool:
        """Whether a template that takes tools uses this format."""

    @abstractmethod
    def write_call(self, name: str, arguments: Any) -> str:
        """One call, as a model writes it."""

    @abstractmethod
    def parse_call(self, reader: Reader, tools: Mapping[str, Tool], emit: Emit) -> Waiting[bool]:
        """Parses one call to one of `tools`.

        If it finds none, it emits and releases nothing, and returns False.
        """

    @abstractmethod
    def call_grammar(self, lark: LarkWriter, tool: Tool, arguments: Value) -> str:
        """A Lark expression for one call, whose arguments are such a value. It may raise `SchemaError`."""

    @property
    def markers(self) -> list[str]:
        """All that the parser must see, of what a tokenizer may have control tokens for."""
        return [self.marker, *self.last]

    def openings(self, tools: Mapping[str, Tool]) -> tuple[str, ...]:
        """With an optional marker, the starts of a reply that the parser takes for a call."""
        return ()

    def fit_messages(self, messages: list[dict[str, Any]], tools: Sequence[Tool]) -> list[dict[str, Any]]:
        """Rewrites earlier calls and their results into what this format's templates accept."""
        return messages

    def write_calls(self, functions: Sequence[Mapping[str, Any]]) -> str:
        """The marker and the calls. Each function has a "name" and "arguments"."""
        calls = (self.write_call(function["name"], function["arguments"]) for function in functions)
        return "".join([self.marker, *self.first, "".join(self.between).join(calls), *self.last])

    def parse_calls(self, reader: Reader, tools: Mapping[str, Tool], emit: Emit) -> Waiting[bool]:
        """Parses what follows the marker, and returns whether there was a call."""
        yield from reader.take(*self.first)
        if not (yield from self.parse_call(reader, tools, emit)):
            return False
        end_of_call = reader.mark()
        while (yield from reader.take(*self.between)) and (yield from self.parse_call(reader, tools, emit)):
            end_of_call = reader.mark()
        reader.rewind(end_of_call)
        yield from reader.take(*self.last)
        yield from reader.skip_space()
        # A reply that was cut off among the markers after a call has no text there.
        yield from reader.ends_within("".join(self.last).lstrip(), "".join(self.between).lstrip())
        return True

    def calls_grammar(self, lark: LarkWriter, calls: Sequence[str], parallel: bool, after_prose: bool) -> str:
        """A Lark expression for the marker and the calls, each of which is one of `calls`."""
        lark.rules.append("call: " + " | ".join(calls))
        if self.marker_is_optional:
            opening = f"{lark.spell(self.marker)}?" if lark.is_control(self.marker) else ""
        elif after_prose:
            opening = lark.text_until(self.marker)
        else:
            opening = lark.spell(self.marker)
        more = f"({lark.spell(*self.between)} call)*" if parallel else ""
        return f"{opening} {lark.spell(*self.first)} call {more} {lark.spell(*self.last)}"


class ThinkingFormat:
    """Thinking that opens a reply, between two markers. It keeps no state."""

    start_pieces: tuple[str, ...]
    """Each is a control token, or text."""
    end: str
    is_readable_without_markers = False
    """Whether a reply that is not parsed needs no special tokens kept, for a reader to find the answer."""

    @property
    def start(self) -> str:
        return "".join(self.start_pieces).strip()

    @property
    def markers(self) -> list[str]:
        return [*self.start_pieces, self.end]

    def is_only_text_to(self, template: str) -> bool:
        """Whether a template keeps earlier thinking only if it is a part of the content."""
        return False

    def with_thinking_as_text(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """The messages for such a template."""
        return list(map(self.within_content, messages))

    def within_content(self, message: dict[str, Any]) -> dict[str, Any]:
        """An assistant's message whose content begins with its thinking, as the model wrote it."""
        if message["role"] != "assistant" or not (thinking := thinking_of(message)):
            return message
        return message | {"content": f"{self.start}{thinking}{self.end}{message['content']}"}

    def matches(self, template: str) -> bool:
        return self.start in template or self.end in template

    def parse(self, reader: Reader, has_begun: bool, emit: Emit) -> Waiting[None]:
        """Parses the thinking, if there is any. It `has_begun` if the prompt ends with `start`."""
        if not has_begun and not (yield from reader.take(self.start)):
            return
        yield from reader.skip_space()
        yield from reader.until(self.end, partial(emit, "thinking"))
        # Up to two newlines part the thinking from the answer. Other whitespace is the answer's.
        for _ in range(2):
            if (yield from reader.peek()) == "\n":
                reader.advance()

    def grammar(self, lark: LarkWriter, has_begun: bool) -> str:
        """A Lark expression for all that `parse` passes over."""
        rest = f"{lark.text_until(self.end)} GAP?"
        return rest if has_begun else f"({lark.spell(*self.start_pieces)} {rest})?"
