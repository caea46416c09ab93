"""`context_management`: the edits by which a client has old thinking and old results cleared."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import pydantic

from elinvar.errors import RequestError
from elinvar.frontend.chat_request import Chat
from elinvar.server.preparation import history
from elinvar.server.preparation.parsing import Body
from elinvar.server.preparation.served_model import ServedModel
from elinvar.server.serializing import Json

_CLEARED = "[This result was cleared to make room.]"
# Anthropic's defaults.
_TRIGGER_TOKENS = 100_000
_KEPT_TOOL_USES = 3
_KEPT_THINKING_TURNS = 1
# Each edit tokenizes the whole chat.
_MAX_EDITS = 8


class _Amount(Body):
    type: Literal["input_tokens", "tool_uses", "thinking_turns", "all"]
    value: int = pydantic.Field(0, ge=0)


class _Edit(Body):
    type: str
    keep: _Amount | Literal["all"] | None = None
    trigger: _Amount | None = None
    clear_at_least: _Amount | None = None
    clear_tool_inputs: bool | list[str] | None = None
    exclude_tools: list[str] | None = None

    def kept(self, default: int) -> int | None:
        """How many of the latest are kept, or None for all."""
        if self.keep is None:
            return default
        return None if self.keep == "all" or self.keep.type == "all" else self.keep.value


class ContextManagement(Body):
    edits: list[_Edit] = pydantic.Field([], max_length=_MAX_EDITS)


def edited(served: ServedModel, chat: Chat, edits: Sequence[_Edit]) -> tuple[Chat, list[Json]]:
    """The chat after the edits, and the reports of those that cleared anything."""
    reports = []
    for index, edit in enumerate(edits):
        if edit.type == "clear_thinking_20251015":
            shorter, count = _clear_thinking(chat, edit)
            counted = "cleared_thinking_turns"
        elif edit.type == "clear_tool_uses_20250919":
            shorter, count = _clear_tool_uses(served, chat, edit)
            counted = "cleared_tool_uses"
        else:
            field = f"context_management.edits[{index}]"
            raise RequestError(field, f"has the type {edit.type[:40]!r}, which is not supported")
        if not count:
            continue
        saved = history.count_tokens(served, chat) - history.count_tokens(served, shorter)
        if edit.clear_at_least is None or saved >= edit.clear_at_least.value:
            chat = shorter
            reports.append({"type": edit.type, counted: count, "cleared_input_tokens": max(saved, 0)})
    return chat, reports


def _clear_thinking(chat: Chat, edit: _Edit) -> tuple[Chat, int]:
    kept = edit.kept(_KEPT_THINKING_TURNS)
    # By the start of each turn with thinking: where the last of it is.
    ends: dict[int, int] = {}
    start = 0
    for index, message in enumerate(chat.messages):
        if message["role"] == "user":
            start = index
        elif "reasoning_content" in message:
            ends[start] = index + 1
    if kept is None or len(ends) <= kept:
        return chat, 0
    count = len(ends) - kept
    return history.without_thinking_before(chat, list(ends.values())[count - 1]), count


def _clear_tool_uses(served: ServedModel, chat: Chat, edit: _Edit) -> tuple[Chat, int]:
    calls = [call for message in chat.messages for call in message.get("tool_calls", ())]
    trigger = edit.trigger or _Amount(type="input_tokens", value=_TRIGGER_TOKENS)
    size = len(calls) if trigger.type == "tool_uses" else history.count_tokens(served, chat)
    kept = edit.kept(_KEPT_TOOL_USES)
    if kept is None or size <= trigger.value:
        return chat, 0
    excluded = set(edit.exclude_tools or ())
    old_calls = calls[: max(len(calls) - kept, 0)]
    names = {call["id"]: call["function"]["name"] for call in old_calls}
    cleared = {call_id for call_id, name in names.items() if name not in excluded}
    inputs = edit.clear_tool_inputs
    without_input = set(names.values()) if inputs is True else set(inputs or ())

    def cleared_call(call: Json) -> Json:
        if call["id"] in cleared and call["function"]["name"] in without_input:
            return call | {"function": call["function"] | {"arguments": "{}"}}
        return call

    messages = []
    for message in map(dict, chat.messages):
        if message.get("tool_call_id") in cleared:
            message["content"] = _CLEARED
        if "tool_calls" in message:
            message["tool_calls"] = [cleared_call(call) for call in message["tool_calls"]]
        messages.append(message)
    return replace(chat, messages=messages), len(cleared)
