"""Tools, and the ways in which models write calls to them."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from elinvar.errors import RequestError

_NAME = re.compile(r"[\w.:/-]{1,128}")


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None
    parameters: dict[str, Any]
    strict: bool

    @classmethod
    def read(cls, field: str, given: object, schema_key: str) -> Self:
        if (
            not isinstance(given, dict)
            or not isinstance(name := given.get("name"), str)
            or not _NAME.fullmatch(name)
        ):
            raise RequestError(field, "needs a name of up to 128 letters, digits and _.:/-")
        for key, kind, expected in (
            ("description", str, "a string"),
            (schema_key, dict, "a JSON schema"),
            ("strict", bool, "true or false"),
        ):
            if not isinstance(given.get(key), kind | None):
                raise RequestError(f"{field}.{key}", f"must be {expected}")
        return cls(name, given.get("description"), given.get(schema_key) or {}, bool(given.get("strict")))

    def described(self) -> dict[str, Any]:
        """As chat templates expect it."""
        parameters = self.parameters or {"type": "object", "properties": {}}
        return {
            "type": "function",
            "function": {"name": self.name, "description": self.description or "", "parameters": parameters},
        }


@dataclass(frozen=True)
class ToolUse:
    shown: Sequence[Tool] = ()
    """Those that the prompt describes."""
    callable: Sequence[Tool] = ()
    required: bool = False
    parallel: bool = False

    @classmethod
    def of(cls, tools: Sequence[Tool], mode: str, name: str | None = None, parallel: bool = True) -> Self:
        """`mode` is auto, none or required. With a `name`, exactly one call to that tool is."""
        names = [tool.name for tool in tools]
        if len(set(names)) < len(names):
            raise RequestError("tools", "has two tools with one name")
        if name is not None and name not in names:
            raise RequestError("tool_choice", f"names {name[:40]!r}, which is not among the tools")
        if mode == "required" and not tools:
            raise RequestError("tool_choice", "requires a call, but there are no tools")
        if mode == "none":
            return cls()
        chosen = [tool for tool in tools if name in (None, tool.name)]
        return cls(tools, chosen, mode == "required", parallel and name is None)


@dataclass(frozen=True)
class CallFormat:
    """Calls are written as `marker first call (between call)* last`."""

    marker: str
    first: tuple[str, ...] = ()
    between: tuple[str, ...] = ()
    last: tuple[str, ...] = ()
    arguments_key: str = "arguments"
    name_end: str | None = None
    """With it a call is its name, this marker and its arguments; otherwise it is a JSON object."""
    is_bare: bool = False
    """The marker is optional, so calls can only open a reply."""

    @property
    def openings(self) -> tuple[str, ...]:
        return (self.marker, "{") if self.is_bare else ()

    @property
    def markers(self) -> list[str]:
        """All that a tokenizer may have control tokens for."""
        return [self.marker, *self.last, *([self.name_end, "[CALL_ID]"] if self.name_end else [])]

    def around_arguments(self, name: str) -> tuple[list[str], list[str]]:
        if self.name_end:
            return [name, self.name_end], []
        return [f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{self.arguments_key}": '], ["}"]


HERMES = CallFormat(
    "<tool_call>", ("\n",), ("\n", "</tool_call>", "\n", "<tool_call>", "\n"), ("\n", "</tool_call>")
)
LLAMA3 = CallFormat("<|python_tag|>", between=("; ",), arguments_key="parameters", is_bare=True)
MISTRAL = CallFormat("[TOOL_CALLS]", ("[",), (", ",), ("]",))
MISTRAL_ARGS = CallFormat("[TOOL_CALLS]", between=("[TOOL_CALLS]",), name_end="[ARGS]")


def native_format(template: str) -> CallFormat | None:
    """None if the template has no tools, or writes calls in a way that is not known here."""
    if not re.search(r"\btools\b", template) or "<function=" in template:
        return None
    clues = {"<tool_call>": HERMES, "[ARGS]": MISTRAL_ARGS, "[TOOL_CALLS]": MISTRAL, "ipython": LLAMA3}
    return next((form for clue, form in clues.items() if clue in template), None)
