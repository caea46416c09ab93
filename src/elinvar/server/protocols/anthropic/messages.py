"""Anthropic's system prompt and messages, as a chat's."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, Literal

from elinvar.errors import RequestError
from elinvar.frontend.chat_request import Chat
from elinvar.sampling import checks
from elinvar.server.preparation.left_out import LeftOut
from elinvar.server.preparation.parsing import Body
from elinvar.server.preparation.served_model import ServedModel
from elinvar.server.preparation.unreadable import readable_text
from elinvar.server.serializing import Json
from elinvar.text.chat.messages import add_thinking

# Claude Code's note to Anthropic's billing. It comes first and keeps changing, so no prompt would be cached.
_BILLING_HEADER = re.compile(r"^x-anthropic-billing-header:.*\n?", re.MULTILINE)
_NEEDS = {"tool_use": "an id, a name and an object as its input", "tool_result": "a tool_use_id"}
_PROBE = [
    {"role": "system", "content": "8041701"},
    {"role": "user", "content": "8041702"},
    {"role": "system", "content": "8041703"},
]


class TurnConfig(Body):
    effort: str | None = None


class Message(Body):
    role: Literal["user", "assistant", "system"]
    content: Any = None
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: TurnConfig | None = None


def chat_messages(served: ServedModel, system: object, messages: Sequence[Message]) -> list[Json]:
    instructions, headers = _BILLING_HEADER.subn("", readable_text(served.left_out, system, "system"))
    if headers:
        served.left_out.add("billing header")
    translated: list[Json] = []
    last_of_user = max((index for index, each in enumerate(messages) if each.role == "user"), default=-1)
    for index, message in enumerate(messages):
        if message.clear_at == "next_user_message" and message.role == "system" and index < last_of_user:
            continue
        if message.content is None and message.role == "system" and message.output_config:
            continue
        translated += _translate(served.left_out, message, f"messages[{index}].content")
    has_reminders = headers and any(message["role"] == "system" for message in translated)
    if has_reminders and _moves_system_messages(served):
        translated = [_as_reminder(each) if each["role"] == "system" else each for each in translated]
    has_instructions = instructions if headers else system
    return [{"role": "system", "content": instructions}, *translated] if has_instructions else translated


def _translate(left_out: LeftOut, message: Message, field: str) -> Iterator[Json]:
    """The chat's messages for one of Anthropic's. Each tool result becomes a message of its own."""
    blocks = [message.content] if isinstance(message.content, str) else checks.items(field, message.content)
    own: Json = {"role": message.role}
    texts = []
    may_have_no_text = False
    for block in blocks:
        match block:
            case {"type": "tool_use", "id": str(call_id), "name": str(name), "input": dict(arguments)}:
                call = {"id": call_id, "function": {"name": name, "arguments": json.dumps(arguments)}}
                own.setdefault("tool_calls", []).append(call)
            case {"type": "tool_result", "tool_use_id": str(call_id), **result}:
                may_have_no_text = True
                text = readable_text(left_out, result.get("content"), field)
                if result.get("is_error"):
                    text = "Error: " + text
                yield {"role": "tool", "tool_call_id": call_id, "content": text}
            case {"type": "tool_use" | "tool_result" as kind}:
                raise RequestError(field, f"has a {kind} block, which needs {_NEEDS[kind]}")
            case {"type": "tool_addition" | "tool_removal"}:
                may_have_no_text = True  # It changes the list of tools instead.
            case {"type": "thinking", "thinking": str(thinking)}:
                add_thinking(own, thinking)
            case {"type": "redacted_thinking"}:
                left_out.add("redacted_thinking")
            case _:
                texts.append(block)
    if texts or not may_have_no_text:
        yield own | {"content": readable_text(left_out, texts, field)}


def _moves_system_messages(served: ServedModel) -> bool:
    """Whether a later system message ends up at the prompt's start, where each new one spoils the cache."""
    with suppress(RequestError):
        prompt = served.input_processor.render(Chat(_PROBE))
        return prompt.find(_PROBE[2]["content"]) < prompt.find(_PROBE[1]["content"])
    return False


def _as_reminder(message: Json) -> Json:
    """The form that Claude Code itself uses for a model without later system messages."""
    return {"role": "user", "content": f"<system-reminder>\n{message['content']}\n</system-reminder>"}
