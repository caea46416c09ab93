"""Tools as Chat Completions nests them, and as Responses lays them flat."""

from elinvar.errors import RequestError
from elinvar.server.http import Json
from elinvar.text.chat.tools import Tool, ToolUse


def read_tools(given: list[Json] | None, choice: object, parallel: bool | None) -> ToolUse:
    tools = []
    for index, entry in enumerate(given or ()):
        if entry.get("type", "function") != "function":
            raise RequestError(
                f"tools[{index}]", f"has the type {str(entry['type'])[:40]!r}; only functions are supported"
            )
        tools.append(Tool.read(f"tools[{index}]", entry.get("function", entry), "parameters"))
    match choice:
        case None | "auto" | "none" | "required":
            return ToolUse.of(tools, choice or "auto", None, parallel is not False)
        case {"function": {"name": str(name)}} | {"type": "function", "name": str(name)}:
            return ToolUse.of(tools, "required", name)
    raise RequestError("tool_choice", 'must be "auto", "none", "required", or name a function')
