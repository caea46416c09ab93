"""The items of a conversation, as a chat's messages."""

import json
from typing import Any

from elinvar.errors import RequestError
from elinvar.server.preparation.left_out import LeftOut
from elinvar.server.preparation.unreadable import note_for, readable_text
from elinvar.server.protocols.openai.responses.tools import TOOL_SEARCH, Toolbox, flat_name
from elinvar.server.serializing import Json
from elinvar.text.chat.messages import add_thinking
from elinvar.text.chat.tools import CUSTOM_INPUT

# The members without which an item of a known type cannot be read.
_NEEDS = {
    "message": "a role and a content",
    "function_call": "a call_id, a name and arguments, all strings",
    "custom_tool_call": "a call_id, a name and an input, all strings",
    "function_call_output": "a call_id and an output",
    "custom_tool_call_output": "a call_id and an output",
}


class Transcript:
    """A reply's thinking, text and calls are separate items, but one message."""

    def __init__(self, left_out: LeftOut, toolbox: Toolbox) -> None:
        self.messages: list[Json] = []
        self.effort: str | None = None
        """The last reasoning effort that an item has set."""
        self._left_out = left_out
        self._toolbox = toolbox

    def add(self, item: Any, field: str) -> None:
        match item:
            case {"type": "function_call", "call_id": str(), "name": str(), "arguments": str(arguments)}:
                self._call(item["call_id"], self._toolbox.name_of(item), arguments)
            case {"type": "custom_tool_call", "call_id": str(), "name": str(), "input": str(text)}:
                self._call(item["call_id"], self._toolbox.name_of(item), json.dumps({CUSTOM_INPUT: text}))
            case {"type": "tool_search_call", "call_id": str(call_id), "arguments": arguments}:
                self._call(call_id, TOOL_SEARCH, json.dumps(arguments))
            case {
                "type": "function_call_output" | "custom_tool_call_output",
                "call_id": str(call_id),
                "output": output,
            }:
                self._result(call_id, self._text(output, f"{field}.output"))
            case {"type": "function_call_output", "name": str(name), "output": output}:
                # A tool's report that answers no call.
                self._say("user", f"{name}: {self._text(output, f'{field}.output')}")
            case {"type": "tool_search_output", "call_id": str(call_id), "tools": list(found)}:
                self._result(call_id, _found_tools(found))
            case {"type": "additional_tools", "tools": list()}:
                pass  # They are in the toolbox.
            case {"type": "reasoning"}:
                if item.get("encrypted_content"):
                    self._left_out.add("encrypted_content")
                add_thinking(self._reply(), self._text(item.get("content") or item.get("summary"), field))
            case {"type": "configuration_update"}:
                self._configure(item, field)
            case {"type": "compaction_trigger"}:
                raise RequestError(field, "asks for compaction, which is not supported")
            case {"type": "current_time_reminder", "current_time": str(time)}:
                self._say("user", f"The time is {time}.")
            case {"role": "assistant", "content": content}:
                self._reply()["content"] = self._text(content, f"{field}.content")
            case {"role": "system" | "developer" | "user" as role, "content": content}:
                self._say(role, self._text(content, f"{field}.content"))
            case {"type": "agent_message", "content": content}:
                self._say("user", self._text(content, f"{field}.content"))
            case {"type": str(kind)} if kind in _NEEDS:
                raise RequestError(field, f"is a {kind}, which needs {_NEEDS[kind]}")
            case {"type": str(kind)} if kind.endswith("_call"):
                self._reply()["content"] = note_for(self._left_out, kind)
            case {"type": str(kind)}:
                self._say("user", note_for(self._left_out, kind))
            case _:
                raise RequestError(field, f"must be an item with a type, or have {_NEEDS['message']}")

    def _text(self, content: object, field: str) -> str:
        return readable_text(self._left_out, content, field)

    def _say(self, role: str, text: str) -> None:
        self.messages.append({"role": role, "content": text})

    def _call(self, call_id: str, name: str, arguments: str) -> None:
        call = {"id": call_id, "function": {"name": name, "arguments": arguments}}
        self._reply(extends_text=True).setdefault("tool_calls", []).append(call)

    def _result(self, call_id: str, text: str) -> None:
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": text})

    def _reply(self, extends_text: bool = False) -> Json:
        """The assistant's message that the next item belongs to."""
        messages = self.messages
        follows_reply = messages and messages[-1]["role"] == "assistant"
        if not follows_reply or (messages[-1].get("content") and not extends_text):
            messages.append({"role": "assistant"})
        return messages[-1]

    def _configure(self, update: Json, field: str) -> None:
        for name in ("text", "tools"):
            if update.get(name):
                raise RequestError(f"{field}.{name}", f"is not supported; set the request's own {name}")
        match update:
            case {"reasoning": {"effort": str(effort)}}:
                self.effort = effort


def _found_tools(entries: list[Any]) -> str:
    """A search's result. The definitions join the request's tools, so their names are enough."""
    names = []
    for entry in entries:
        match entry:
            case {"type": "namespace", "name": namespace, "tools": members}:
                names += [flat_name(namespace, member.get("name", "")) for member in members]
            case {"name": str(name)}:
                names.append(name)
    return f"You can now call: {', '.join(names)}" if names else "No tool was found."
