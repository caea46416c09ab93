"""The tools of a Responses request, as the flat list of functions that a model is shown."""

from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple, TypeAlias

from elinvar.errors import RequestError
from elinvar.frontend.fields import renamed_fields
from elinvar.sampling import checks
from elinvar.server.preparation.left_out import LeftOut
from elinvar.server.serializing import Json
from elinvar.text.chat.tools import ToolUse, read_tools

CallType: TypeAlias = Literal["function_call", "custom_tool_call", "tool_search_call"]

TOOL_SEARCH = "tool_search"
"""The function that stands for a client's search among its own tools."""

_DEFAULT_NAMESPACE = "functions"
_SEPARATOR = "__"
# The beginnings of the types that OpenAI's own servers run.
_HOSTED = (
    "clock",
    "code_interpreter",
    "file_search",
    "image_generation",
    "mcp",
    "programmatic_tool_calling",
    "tool_search",
    "web_search",
)


class Callee(NamedTuple):
    """How the client knows a tool."""

    call_type: CallType
    name: str
    namespace: str | None = None


def flat_name(namespace: object, name: str) -> str:
    if not namespace or namespace == _DEFAULT_NAMESPACE:
        return name
    return f"{str(namespace).removesuffix(_SEPARATOR)}{_SEPARATOR}{name}"


class Toolbox:
    """The request's own tools, and those that the items of its conversation add."""

    def __init__(self, left_out: LeftOut, tools: object, items: Iterable[tuple[Any, str]]) -> None:
        """`items` come with their fields."""
        self.callees: dict[str, Callee] = {}
        """By the name that the model sees."""
        self._left_out = left_out
        self._entries: dict[str, tuple[str, Any]] = {}
        """By the same name: a tool's field, and its definition as `read_tools` takes it."""
        for name, field, entry in self._flattened("tools", tools or []):
            if name in self._entries:
                raise RequestError("tools", "has two tools with one name")
            self._entries[name] = (field, entry)
        for item, item_field in items:
            match item:
                case {"type": "additional_tools" | "tool_search_output" as kind, "tools": added}:
                    for name, field, entry in self._flattened(f"{item_field}.tools", added):
                        is_loaded = {"defer_loading": False} if kind == "tool_search_output" else {}
                        self._entries[name] = (field, entry | is_loaded)
        self._by_own_name: dict[str, list[str]] = {}
        for name, callee in self.callees.items():
            self._by_own_name.setdefault(callee.name, []).append(name)

    def name_of(self, reference: Json) -> str:
        """The model's name for the tool that a call or a choice names, with or without its namespace."""
        name = flat_name(reference.get("namespace"), reference["name"])
        candidates = self._by_own_name.get(name, [])
        return candidates[0] if len(candidates) == 1 else name

    def tool_use(self, tool_choice: Any, parallel_tool_calls: bool | None) -> ToolUse:
        """A deferred tool stays hidden until it is found, if the client has a search to find it with."""
        search = self.callees.get(TOOL_SEARCH)
        hides_deferred = search is not None and search.call_type == "tool_search_call"
        shown = [
            (field, entry)
            for field, entry in self._entries.values()
            if not (hides_deferred and entry.get("defer_loading"))
        ]
        fields = {
            f"tools[{index}]{member}": f"{field}{member}"
            for index, (field, _) in enumerate(shown)
            for member in ("", ".description", ".parameters", ".strict", ".format")
        }
        with renamed_fields(fields):
            return read_tools([entry for _, entry in shown], self._choice(tool_choice), parallel_tool_calls)

    def _choice(self, given: Any) -> Any:
        match given:
            case {"type": "allowed_tools", "tools": list(allowed)}:
                return given | {"tools": list(self._allowed(allowed))}
            case {"type": "function" | "custom", "name": str()}:
                return given | {"name": self.name_of(given)}
            case {"type": str(kind)} if kind.startswith(_HOSTED):
                raise RequestError(
                    "tool_choice", f"names the hosted tool {kind[:40]!r}, which is not run here"
                )
        return given

    def _allowed(self, references: Iterable[Any]) -> Iterator[Any]:
        for reference in references:
            match reference:
                case {"type": "namespace", "name": str(namespace)}:
                    names = (name for name, callee in self.callees.items() if callee.namespace == namespace)
                    yield from ({"type": "function", "name": name} for name in names)
                case {"type": "function" | "custom", "name": str()}:
                    yield reference | {"name": self.name_of(reference)}
                case {"type": "tool_search"} if TOOL_SEARCH in self.callees:
                    yield {"type": "function", "name": TOOL_SEARCH}
                case _:
                    yield reference

    def _flattened(self, list_field: str, entries: object) -> Iterator[tuple[str, str, Json]]:
        """Each tool's name, field and definition."""
        for index, entry in enumerate(checks.items(list_field, entries)):
            field = f"{list_field}[{index}]"
            match entry:
                case {"type": "namespace", "name": str(namespace), "tools": list(members)}:
                    about = entry.get("description")
                    for position, member in enumerate(members):
                        # A namespace's description is shown once, since it may be long.
                        yield self._tool(f"{field}.tools[{position}]", member, namespace, about)
                        about = None
                case {"type": "namespace"}:
                    raise RequestError(field, "needs a name and a list of tools")
                case {"type": "tool_search", "execution": "client"}:
                    self.callees[TOOL_SEARCH] = Callee("tool_search_call", TOOL_SEARCH)
                    yield TOOL_SEARCH, field, entry | {"type": "function", "name": TOOL_SEARCH}
                case {"type": str(kind)} if kind.startswith(_HOSTED):
                    self._left_out.add(f"hosted tool {kind}")
                case _:
                    yield self._tool(field, entry)

    def _tool(
        self, field: str, entry: Any, namespace: str | None = None, about: object = None
    ) -> tuple[str, str, Json]:
        with renamed_fields({"tools[0]": field}):
            match entry:
                case {"function": dict(nested)} | {"custom": dict(nested)}:
                    entry = nested | {"type": entry.get("type", "function")}
            if not isinstance(entry, dict) or not isinstance(entry.get("name"), str):
                read_tools([entry], None, None)  # It says what is wrong.
        name = flat_name(namespace, entry["name"])
        call_type: CallType = "custom_tool_call" if entry.get("type") == "custom" else "function_call"
        self.callees[name] = Callee(call_type, entry["name"], namespace)
        definition = entry | {"name": name}
        if about and isinstance(entry.get("description"), str | None):
            definition["description"] = f"{entry.get('description') or ''}\n\n{namespace}: {about}".lstrip()
        return name, field, definition
