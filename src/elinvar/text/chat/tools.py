"""The tools that a chat offers, and which of them the model may or must call."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

from elinvar.errors import RequestError

Schema: TypeAlias = dict[str, Any]
"""A JSON schema."""

NAME_LETTERS = re.compile(r"[\w.:/-]*")
_NAME = re.compile(r"[\w.:/-]{1,128}")


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None
    parameters: Schema
    strict: bool
    """Its arguments are held to the schema, also when the model chooses whether to call."""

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
    def of(cls, tools: Sequence[Tool], mode: str, name: str | None = None, parallel: bool = True) -> Self:
        """`mode` is auto, none or required. A `name` allows only one call, to that tool."""
        names = [tool.name for tool in tools]
        if len(set(names)) < len(names):
            raise RequestError("tools", "has two tools with one name")
        if name is not None and name not in names:
            raise RequestError("tool_choice", f"names {name[:40]!r}, which is not among the tools")
        if mode == "required" and not tools:
            raise RequestError("tool_choice", "requires a call, but there are no tools")
        if mode == "none":
            return cls()
        return cls(
            shown=tuple(tools),
            callable=tuple(tool for tool in tools if name in (None, tool.name)),
            required=mode == "required",
            parallel=parallel and name is None,
        )

    @property
    def is_enforced(self) -> bool:
        """Whether calls need a grammar. Otherwise they are the model's own text."""
        if not self.callable:
            return False
        return self.required or not self.parallel or any(tool.strict for tool in self.callable)


def read_tools(tools: object, tool_choice: object, parallel_tool_calls: object) -> ToolUse:
    """Reads OpenAI's three fields, nested as in Chat Completions or flat as in Responses."""
    if not isinstance(tools, list | tuple | None):
        raise RequestError("tools", f"must be a list of tools, not a {type(tools).__name__}")
    if not isinstance(parallel_tool_calls, bool | None):
        raise RequestError("parallel_tool_calls", "must be true or false")
    functions = [_read_function(f"tools[{index}]", entry) for index, entry in enumerate(tools or ())]
    match tool_choice:
        case None | "auto" | "none" | "required":
            return ToolUse.of(functions, tool_choice or "auto", parallel=parallel_tool_calls is not False)
        case {"function": {"name": str(name)}} | {"type": "function", "name": str(name)}:
            return ToolUse.of(functions, "required", name)
    raise RequestError("tool_choice", 'must be "auto", "none", "required", or name a function')


def _read_function(field: str, entry: object) -> Tool:
    if not isinstance(entry, Mapping):
        raise RequestError(
            field, 'must be of the form {"type": "function", "function": {"name": ..., "parameters": ...}}'
        )
    if entry.get("type", "function") != "function":
        raise RequestError(field, f"has the type {str(entry['type'])[:40]!r}; only functions are supported")
    return Tool.read(field, entry.get("function", entry), "parameters")
