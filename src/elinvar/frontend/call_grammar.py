"""The grammar of a call to one tool. It is made in a sandbox process."""

from collections.abc import Mapping
from typing import NamedTuple

from elinvar.errors import RequestError
from elinvar.text.chat.formats.base import CallFormat
from elinvar.text.chat.grammars.branch import Branch
from elinvar.text.chat.grammars.custom import text_language
from elinvar.text.chat.grammars.places import SchemaError, Site
from elinvar.text.chat.grammars.regular import LanguageError
from elinvar.text.chat.grammars.values import Member, Shape, Value, checked_lark, with_values
from elinvar.text.chat.lark import LarkWriter
from elinvar.text.chat.tools import CUSTOM_INPUT, Schema, TextGrammar, Tool

_ANY_OBJECT: Schema = {"type": "object"}


class CallGrammar(NamedTuple):
    expression: str
    rules: list[str]


def call_grammar(
    field: str, calls: CallFormat, control_ids: Mapping[str, int], prefix: str, tool: Tool, is_required: bool
) -> CallGrammar:
    """The names of its rules have the `prefix`. Only a strict tool is refused for its schema."""

    def write(arguments: Value) -> CallGrammar:
        lark = LarkWriter(control_ids, prefix)
        return CallGrammar(calls.call_grammar(lark, tool, arguments), lark.rules)

    def write_checked(arguments: Value) -> CallGrammar:
        grammar = write(arguments)
        checked_lark(grammar.expression, grammar.rules)
        return grammar

    try:
        if tool.grammar:
            return write_checked(_custom_arguments(tool.grammar))
        if not is_required and not tool.strict and not tool.is_custom:
            return with_values(_ANY_OBJECT, write)
        return with_values(_closed(tool.parameters), write_checked, None if tool.strict else _ANY_OBJECT)
    except LanguageError as error:
        raise RequestError(field, f"has a grammar that {error}") from None
    except SchemaError as error:
        raise RequestError(field, f"is invalid or not supported: {error}") from None


def _closed(parameters: Schema) -> Schema:
    """A function that lists its parameters, or has none, takes no others."""
    if "properties" in parameters or not parameters:
        return _ANY_OBJECT | {"additionalProperties": False} | parameters
    return _ANY_OBJECT | parameters


def _custom_arguments(grammar: TextGrammar) -> Value:
    text = Branch("string", languages=(text_language(grammar),), sites=(Site("format", "the grammar"),))
    member = Member(CUSTOM_INPUT, Value([Shape(text)]), is_required=True)
    return Value([Shape(Branch("object", required=(CUSTOM_INPUT,)), [member])])
