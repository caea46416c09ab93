"""Anthropic's system prompt and messages, as a chat's."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from elinvar.errors import RequestError
from elinvar.sampling import checks
from elinvar.server.preparation.left_out import LeftOut
from elinvar.server.preparation.parsing import Body
from elinvar.server.preparation.unreadable import readable_text
from elinvar.server.serializing import Json
from elinvar.text.chat.messages import add_thinking

# Claude Code's note to Anthropic's billing. It comes first and keeps changing, so no prompt would be cached.
_BILLING_HEADER = re.compile(r"^x-anthropic-billing-header:.*\n?", re.MULTILINE)
_NEEDS = {"tool_use": "an id, a name and an object as its input", "tool_result": "a tool_use_id"}


class TurnConfig(Body):
    effort: str | None = None


class Message(Body):
    role: Literal["user", "assistant", "system"]
    content: Any = None
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: TurnConfig | None = None


def chat_messages(left_out: LeftOut, system: object, messages: Sequence[Message]) -> list[Json]:
    instructions, is_claude_code = _BILLING_HEADER.subn("", readable_text(left_out, system, "system"))
    translated: list[Json] = []
    last_of_user = max((index for index, each in enumerate(messages) if each.role == "user"), default=-1)
    for index, message in enumerate(messages):
        has_expired = message.clear_at == "next_user_message" and index < last_of_user
        only_configures = message.content is None and message.output_config
        if message.role != "system" or not (has_expired or only_configures):
            translated += _translate(left_out, message, f"messages[{index}].content")
    if is_claude_code:
        left_out.add("billing header")
        system = instructions
        translated = _with_reminders_in_place(translated)
    return [{"role": "system", "content": instructions}, *translated] if system else translated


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


def _with_reminders_in_place(messages: list[Json]) -> list[Json]:
    """Adds each later system message to the question or result before it.

    Claude Code sends new ones as it goes. Many templates take a system message only at the prompt's start,
    where each would spoil the cache, and some repeat all tools beside each.
    """
    placed: list[tuple[Json, list[str]]] = []
    for message in messages:
        if message["role"] != "system":
            placed.append((message, [message["content"]]))
            continue
        if not placed or placed[-1][0]["role"] == "assistant":
            placed.append(({"role": "user"}, []))
        _, texts = placed[-1]
        texts.append(f"<system-reminder>\n{message['content']}\n</system-reminder>")
    return [message | {"content": "\n\n".join(texts)} for message, texts in placed]
