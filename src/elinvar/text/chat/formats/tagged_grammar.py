"""The grammar of arguments between tags, which the parser must read back as the values that they are."""

from dataclasses import replace
from typing import Protocol

from elinvar.text.chat.grammars.branch import Branch
from elinvar.text.chat.grammars.members import members_grammar
from elinvar.text.chat.grammars.patterns import whole_language
from elinvar.text.chat.grammars.regular import NOTHING, Regular, Speller, either, probe, without
from elinvar.text.chat.grammars.unquoted import (
    bare_keys,
    may_end_unseen,
    scalar_pattern,
    text_before,
)
from elinvar.text.chat.grammars.value_grammar import ValueGrammar
from elinvar.text.chat.grammars.values import Shape, Value
from elinvar.text.chat.lark import LarkWriter, literal, one_of
from elinvar.text.chat.parameter_types import parameter_types
from elinvar.text.chat.tools import Schema, Tool

_SPACE = r"[\s\x1C-\x1F]*"
_LOOKS = {
    "null": f"(null|None){_SPACE}",
    "boolean": f"([Tt]rue|[Ff]alse){_SPACE}",
    "integer": "[0-9-].*",
    "number": "[0-9-].*",
    "array": r"\[.*",
    "object": r"\{.*",
}
"""By type: the texts that the parser may take for it, and the lexer for its JSON."""


class Tags(Protocol):
    before_key: tuple[str, ...]
    after_key: tuple[str, ...]
    after_value: tuple[str, ...]
    padding: str


class TaggedGrammar:
    def __init__(self, lark: LarkWriter, tags: Tags, tool: Tool) -> None:
        self._lark = lark
        self._tags = tags
        self._tool = tool
        self._json = ValueGrammar(lark)
        self._unquoted = Speller(lark)

    def members(self, shape: Shape) -> str:
        branch = shape.branch
        key_end = self._tags.after_key[0]
        listed = []
        for key, value, is_required in shape.members:
            if key and key_end not in key:
                listed.append(
                    (self._member(literal(key), value, parameter_types(self._tool, key)), is_required)
                )
            elif self._tool.strict:
                problem = (
                    f"has a name that is empty or holds {key_end}, which this model's calls cannot write"
                )
                raise branch.error(problem, "properties", "required")
        types = parameter_types(self._tool, None)
        keyed = [(bare_keys(keys, branch.keys), value) for keys, value in shape.others]
        others = [self._member(self._unquoted.terminal(keys), value, types) for keys, value in keyed if keys]
        return members_grammar(self._lark, branch, listed, others, "")

    def _member(self, key: str, value: Value, types: list[Schema]) -> str:
        lark, tags = self._lark, self._tags
        opening = f"{lark.spell(*tags.before_key)} {key} {lark.spell(*tags.after_key, tags.padding)}"
        return f"{opening} {self._value(value, types)} {lark.spell(*tags.after_value[1:])}"

    def _value(self, value: Value, types: list[Schema]) -> str:
        """A value, its padding and its closing tag. The parser takes it for one of `types`."""
        lark, padding, closer = self._lark, self._tags.padding, self._tags.after_value[0]
        if value.is_free:
            return lark.closed_text(f"(TEXT & ~(TEXT {literal(closer)} TEXT))", padding, closer)
        patterns = []
        strings = []
        in_json = []
        for shape in value.shapes:
            if shape.branch.kind == "string":
                strings.append(shape.branch)
            elif pattern := scalar_pattern(shape.branch):
                patterns.append(pattern)
            else:
                in_json.append(shape)
        ends_unseen = False
        for branch in strings:
            clear = branch
            if in_json or not _are_listed(branch, types):
                clear = _without(branch, _ambiguous(value, in_json, types))
            if clear.values != () and (texts := text_before(closer, clear)):
                patterns.append(self._unquoted.terminal(texts))
                ends_unseen |= bool(branch.languages) and may_end_unseen(clear)
        choices = [lark.closed_text(one_of(patterns), padding, closer, ends_unseen)] if patterns else []
        if in_json:
            ends_unseen = any(shape.branch.step or shape.branch.is_integer is False for shape in in_json)
            choices.append(f"{self._json.value(Value(in_json))} {lark.closer(padding, closer, ends_unseen)}")
        if not choices:
            problem = f"allows no string that this model's calls can write before {closer}"
            raise strings[0].error(problem, "enum", "const", "pattern")
        return one_of(choices)


def _without(branch: Branch, texts: Regular) -> Branch:
    if texts is NOTHING:
        return branch
    if branch.values:
        return replace(branch, values=tuple(each for each in branch.values if not probe(texts).holds(each)))
    return replace(branch, languages=(*branch.languages, without(texts)))


def _are_listed(branch: Branch, types: list[Schema]) -> bool:
    """Whether the parser knows all of a string's values, and so takes none for anything else."""
    known = [text for each in types if each["type"] == "string" for text in each.get("enum", ())]
    return bool(branch.values) and set(known).issuperset(branch.values or ())


def _ambiguous(value: Value, in_json: list[Shape], types: list[Schema]) -> Regular:
    """The strings that would be read as another value, which might not fit."""
    doubtful = {shape.branch.kind for shape in in_json}
    for each in types:
        if each["type"] != "string" and not any(_covers(shape.branch, each) for shape in value.shapes):
            doubtful.add(each["type"])
    return either(*(whole_language(_SPACE + _LOOKS[kind], "s") for kind in sorted(doubtful)))


def _covers(branch: Branch, read_as: Schema) -> bool:
    """Whether a branch allows all that the parser reads as one type."""
    kind = read_as["type"]
    if branch.kind != kind.replace("integer", "number"):
        return False
    if branch.values is None:
        return branch.is_free and (kind == "integer" or not branch.is_integer)
    values = read_as.get("enum", {"null": [None], "boolean": [True, False]}.get(kind))
    return values is not None and all(each in branch.values for each in values)
