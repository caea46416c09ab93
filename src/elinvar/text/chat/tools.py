"""The tools that a chat offers, and which of them the model may or must call."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Self, TypeAlias

from elinvar.errors import RequestError

Schema: TypeAlias = dict[str, Any]
"""A JSON schema."""

NAME_LETTERS = re.compile(r"[\w.:/-]*")
_NAME = re.compile(r"[\w.:/-]{1,128}")

CUSTOM_INPUT = "input"
"""The one parameter of a custom tool, which holds its text."""
_SYNTAXES = {"lark": "Lark grammar", "regex": "regular expression"}


class TextGrammar(NamedTuple):
    """What a custom tool's text must match."""

    syntax: Literal["lark", "regex"]
    definition: str


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None
    parameters: Schema
    strict: bool
    """Its arguments are held to the schema, also when the model chooses whether to call."""
    is_custom: bool = False
    """It takes one text. The model sees a function whose only parameter is `CUSTOM_INPUT`."""
    grammar: TextGrammar | None = None

    @classmethod
    def read(cls, field: str, given: object, schema_key: str) -> Self:
        """Checks and copies a function's definition, whose schema is under `schema_key`."""
        definition = given if isinstance(given, Mapping) else {}
        name = definition.get("name")
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise RequestError(field, "needs a name of up to 128 letters, digits and _.:/-")
        for key, kind, expected in (
            ("description", str, "a string"),
            (schema_key, dict, "a JSON schema"),
            ("strict", bool, "true or false"),
        ):
            if not isinstance(definition.get(key), kind | None):
                raise RequestError(f"{field}.{key}", f"must be {expected}")
        try:
            encoded = json.dumps(definition.get(schema_key) or {}, ensure_ascii=False).encode()
        except (TypeError, ValueError, RecursionError) as error:
            raise RequestError(f"{field}.{schema_key}", f"is not valid JSON: {error}") from None
        return cls(name, definition.get("description"), json.loads(encoded), bool(definition.get("strict")))

    @classmethod
    def read_custom(cls, field: str, given: object) -> Self:
        """Checks and copies the definition of one of OpenAI's custom tools."""
        definition = given if isinstance(given, Mapping) else {}
        grammar = _read_text_format(f"{field}.format", definition.get("format"))
        about = "The tool's whole input, as plain text."
        if grammar:
            about += f" It must match this {_SYNTAXES[grammar.syntax]}:\n{grammar.definition}"
        function = {
            "name": definition.get("name"),
            "description": definition.get("description"),
            "strict": grammar is not None,
            "format": {
                "type": "object",
                "properties": {CUSTOM_INPUT: {"type": "string", "description": about}},
                "required": [CUSTOM_INPUT],
            },
        }
        return replace(cls.read(field, function, "format"), is_custom=True, grammar=grammar)

    def for_template(self) -> dict[str, Any]:
        """The tool as chat templates expect it."""
        parameters = self.parameters or {"type": "object", "properties": {}}
        return {
            "type": "function",
            "function": {"name": self.name, "description": self.description or "", "parameters": parameters},
        }


@dataclass(frozen=True)
class ToolUse:
    """A chat's tools and its tool choice, in no protocol's words. By default there are none."""

    shown: tuple[Tool, ...] = ()
    """The tools that the prompt describes."""
    callable: tuple[Tool, ...] = ()
    required: bool = False
    parallel: bool = False

    @classmethod
    def of(
        cls,
        tools: Sequence[Tool],
        mode: str,
        name: str | None = None,
        parallel: bool = True,
        allowed: Collection[str] | None = None,
    ) -> Self:
        """`mode` is auto, none or required. A `name` allows only one call, to that tool.

        Only the tools named in `allowed` are callable, though all are shown.
        """
        names = {tool.name for tool in tools}
        if len(names) < len(tools):
            raise RequestError("tools", "has two tools with one name")
        chosen = names if allowed is None else set(allowed)
        if name is not None:
            chosen = {name}
        if unknown := chosen - names:
            raise RequestError("tool_choice", f"names {min(unknown)[:40]!r}, which is not among the tools")
        if mode == "required" and not chosen:
            raise RequestError("tool_choice", "requires a call, but there are no tools")
        if mode == "none" or (tools and not chosen):
            return cls()
        return cls(
            shown=tuple(tools),
            callable=tuple(tool for tool in tools if tool.name in chosen),
            required=mode == "required",
            parallel=parallel and name is None,
        )

    @property
    def is_enforced(self) -> bool:
        """Whether calls need a grammar. Otherwise they are the model's own text."""
        if not self.callable:
            return False
        if self.required or not self.parallel or len(self.callable) < len(self.shown):
            return True
        # A custom tool's text can be found only in well-formed arguments.
        return any(tool.strict or tool.is_custom for tool in self.callable)


def read_tools(tools: object, tool_choice: object, parallel_tool_calls: object) -> ToolUse:
    """Reads OpenAI's three fields, nested as in Chat Completions or flat as in Responses."""
    if not isinstance(tools, list | tuple | None):
        raise RequestError("tools", f"must be a list of tools, not a {type(tools).__name__}")
    if not isinstance(parallel_tool_calls, bool | None):
        raise RequestError("parallel_tool_calls", "must be true or false")
    offered = [_read_tool(f"tools[{index}]", entry) for index, entry in enumerate(tools or ())]
    parallel = parallel_tool_calls is not False
    match tool_choice:
        case None | "auto" | "none" | "required":
            return ToolUse.of(offered, tool_choice or "auto", parallel=parallel)
        case {"type": "allowed_tools", **flat}:
            mode, allowed = _read_allowed(flat.get("allowed_tools", flat))
            return ToolUse.of(offered, mode, parallel=parallel, allowed=allowed)
    if (name := _named_tool(tool_choice)) is None:
        raise RequestError("tool_choice", 'must be "auto", "none", "required", or name a function')
    return ToolUse.of(offered, "required", name)


def _read_tool(field: str, entry: object) -> Tool:
    if not isinstance(entry, Mapping):
        raise RequestError(
            field, 'must be of the form {"type": "function", "function": {"name": ..., "parameters": ...}}'
        )
    kind = entry.get("type", "function")
    if kind == "custom":
        return Tool.read_custom(field, entry.get("custom", entry))
    if kind != "function":
        problem = f"has the type {str(kind)[:40]!r}; only functions and custom tools are supported"
        raise RequestError(field, problem)
    return Tool.read(field, entry.get("function", entry), "parameters")


def _read_text_format(field: str, given: object) -> TextGrammar | None:
    match given:
        case None | {"type": "text"}:
            return None
        case {"type": "grammar", **flat}:
            match flat.get("grammar", flat):
                case {"syntax": "lark" | "regex" as syntax, "definition": str(definition)}:
                    return TextGrammar(syntax, definition)
    raise RequestError(
        field, 'must have the type "text", or "grammar" with a definition whose syntax is "lark" or "regex"'
    )


def _named_tool(given: object) -> str | None:
    match given:
        case (
            {"function": {"name": str(name)}}
            | {"custom": {"name": str(name)}}
            | {"type": "function" | "custom", "name": str(name)}
        ):
            return name
    return None


def _read_allowed(given: Any) -> tuple[str, list[str]]:
    """The mode and the names of an `allowed_tools` choice. A hosted tool has no name, and is never called."""
    mode = given.get("mode", "auto") if isinstance(given, Mapping) else None
    if mode not in ("auto", "required") or not isinstance(given.get("tools"), list | tuple):
        raise RequestError("tool_choice", 'must have the mode "auto" or "required", and a list of tools')
    names = []
    for index, entry in enumerate(given["tools"]):
        if (name := _named_tool(entry)) is not None:
            names.append(name)
        elif not isinstance(entry, Mapping) or entry.get("type") in (None, "function", "custom"):
            raise RequestError(f"tool_choice.tools[{index}]", "needs a type and a name")
    return mode, names
