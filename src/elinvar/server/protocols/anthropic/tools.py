"""The tools that a Messages request offers at the end of its conversation."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal

from elinvar.errors import RequestError
from elinvar.server.preparation.left_out import LeftOut
from elinvar.server.preparation.parsing import Body
from elinvar.server.protocols.anthropic.messages import Message
from elinvar.server.serializing import Json
from elinvar.text.chat.tools import Tool, ToolUse

_SEARCH = "tool_search_tool"
# The beginnings of the types that Anthropic's own servers run.
_HOSTED = ("advisor", "code_execution", "mcp_toolset", _SEARCH, "web_fetch", "web_search")


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


def tool_use(
    left_out: LeftOut, entries: list[Json], choice: ToolChoice, messages: Sequence[Message]
) -> ToolUse:
    """A deferred tool is hidden until the conversation refers to it, unless only a hosted search could."""
    tools: list[Tool] = []
    hidden: set[str] = set()
    name = (choice.name or "") if choice.type == "tool" else None
    defers = not any(str(entry.get("type")).startswith(_SEARCH) for entry in entries)
    for index, entry in enumerate(entries):
        if tool := _read(left_out, f"tools[{index}]", entry):
            tools.append(tool)
            if defers and entry.get("defer_loading") and tool.name != name:
                hidden.add(tool.name)
        elif name and entry.get("name") == name:
            raise RequestError("tool_choice", f"names the hosted tool {name[:40]!r}, which is not run here")
    added: dict[str, Tool] = {}
    for field, block in _blocks(messages):
        match block:
            case {"type": "tool_reference", "tool_name": str(found)} | {
                "type": "tool_addition",
                "tool": {"type": "tool_reference", "name": str(found)},
            }:
                hidden.discard(found)
            case {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": dict(entry)}}:
                if tool := _read(left_out, field, entry):
                    added[tool.name] = tool
                    hidden.discard(tool.name)
            case {"type": "tool_removal", "tool": {"type": "tool_reference", "name": str(removed)}}:
                hidden.add(removed)
    tools = [*(tool for tool in tools if tool.name not in added), *added.values()]
    return ToolUse.of(
        [tool for tool in tools if tool.name not in hidden],
        "required" if choice.type in ("any", "tool") else choice.type,
        name,
        parallel=not choice.disable_parallel_tool_use,
    )


def _read(left_out: LeftOut, field: str, entry: Json) -> Tool | None:
    """None for a hosted tool."""
    kind = str(entry.get("type") or "custom")
    if kind.startswith(_HOSTED):
        left_out.add(f"hosted tool {kind}")
        return None
    if kind != "custom":
        raise RequestError(
            field, f"has the type {kind[:40]!r}; only tools with an input_schema are supported"
        )
    tool = Tool.read(field, entry, "input_schema")
    if examples := entry.get("input_examples"):
        shown = f"Examples of its input: {json.dumps(examples, ensure_ascii=False)}"
        return replace(tool, description=f"{tool.description or ''}\n\n{shown}".lstrip())
    return tool


def _blocks(messages: Sequence[Message]) -> Iterator[tuple[str, Any]]:
    """Every block with its field, also those inside results."""
    for index, message in enumerate(messages):
        field = f"messages[{index}].content"
        for block in message.content if isinstance(message.content, list) else ():
            yield field, block
            match block:
                case {"type": "tool_result", "content": list(inner)} | {"tool_changes": list(inner)}:
                    yield from ((field, each) for each in inner)
