"""Ollama's messages, in the form of Chat Completions."""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Sequence
from typing import Any

from elinvar.server.preparation.left_out import LeftOut
from elinvar.server.preparation.parsing import Body
from elinvar.server.protocols.openai.chat_messages import read_messages
from elinvar.server.serializing import Json


class _Function(Body):
    name: str
    arguments: Any = None


class _ToolCall(Body):
    id: str | None = None
    function: _Function


class Message(Body):
    role: str
    content: str | None = None
    thinking: str | None = None
    images: list[Any] | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None


class _OpenCalls:
    """The calls of one message that have no result yet.

    Templates pair calls and results by id, which Ollama's clients leave out. They name the tool at most.
    """

    def __init__(self, calls: Sequence[Json] = ()) -> None:
        self._ids = OrderedDict.fromkeys(call["id"] for call in calls)
        self._by_tool: defaultdict[str | None, deque[str]] = defaultdict(deque)
        for call in calls:
            self._by_tool[call["function"]["name"]].append(call["id"])

    def take(self, result: Message) -> str | None:
        """The id of the call that a result answers: by its id, else by its tool, else by their order."""
        found = result.tool_call_id
        of_tool = self._by_tool[result.tool_name]
        while found not in self._ids and of_tool:
            found = of_tool.popleft()
        if found not in self._ids:
            found = next(iter(self._ids), result.tool_call_id)
        self._ids.pop(found, None)
        return found


def chat_messages(left_out: LeftOut, messages: Sequence[Message]) -> list[Json]:
    """An image in the question is refused, and a note stands in for one in the history."""
    converted = []
    open_calls = _OpenCalls()
    for index, given in enumerate(messages):
        message: Json = {"role": given.role.lower(), "content": _content(given)}
        if given.thinking:
            message["reasoning_content"] = given.thinking
        if given.tool_calls:
            message["tool_calls"] = _calls(given.tool_calls, index)
            open_calls = _OpenCalls(message["tool_calls"])
        if message["role"] == "tool":
            message["tool_call_id"] = open_calls.take(given)
            message["name"] = given.tool_name or None
        converted.append(message)
    return read_messages(left_out, converted)


def _content(message: Message) -> object:
    if not message.images:
        return message.content
    return [*({"type": "image"} for _ in message.images), message.content or ""]


def _calls(calls: Sequence[_ToolCall], position: int) -> list[Json]:
    return [
        {"id": call.id or f"call_{position}_{index}", "function": dict(call.function)}
        for index, call in enumerate(calls)
    ]
