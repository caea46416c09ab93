"""Other forms of a conversation, for templates that refuse it or leave some of it out. None drops text."""

import json
from collections import deque
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, Protocol, TypeAlias

from elinvar.errors import RequestError
from elinvar.text.chat.tools import Tool

Messages: TypeAlias = list[dict[str, Any]]

_INSTRUCTIONS = """You can call these functions:
{functions}

To call one, write its name and its arguments as JSON, in this form:
{example}
Its result will come back to you in <tool_response> tags."""
_EXAMPLE = {"name": "the function's name", "arguments": {"a parameter": "its value"}}
_PAUSE = "..."


class CallWriter(Protocol):
    def write_calls(self, functions: Sequence[Mapping[str, Any]]) -> str: ...


def with_one_system(messages: Messages) -> Messages:
    """Merges the system messages into one at the start."""
    system = [message for message in messages if message["role"] == "system"]
    others = [message for message in messages if message["role"] != "system"]
    if not system:
        return others
    tools = {"tools": system[0]["tools"]} if "tools" in system[0] else {}
    return [{"role": "system", "content": "\n\n".join(each["content"] for each in system), **tools}, *others]


def with_system_from_user(messages: Messages) -> Messages:
    return [message | {"role": "user"} if message["role"] == "system" else message for message in messages]


def with_neighbours_merged(messages: Messages) -> Messages:
    """Merges neighbours of one role, but for calls and results."""
    turns: Messages = []
    contents: list[list[str]] = []
    for message in messages:
        repeats_role = turns and turns[-1]["role"] == message["role"] != "tool"
        if repeats_role and "tool_calls" not in message and "tool_calls" not in turns[-1]:
            contents[-1].append(message["content"])
        else:
            turns.append(message)
            contents.append([message["content"]])
    return [turn | {"content": "\n\n".join(texts)} for turn, texts in zip(turns, contents, strict=True)]


def with_pause_after_results(messages: Messages) -> Messages:
    """Gives the assistant a turn between a tool's result and the user's text, unless it has had one."""
    rewritten: Messages = []
    has_spoken = False
    for message in messages:
        if message["role"] == "user":
            if rewritten and rewritten[-1]["role"] == "tool" and not has_spoken:
                rewritten.append({"role": "assistant", "content": _PAUSE})
            has_spoken = False
        elif message["role"] == "assistant" and "tool_calls" not in message:
            has_spoken = True
        rewritten.append(message)
    return rewritten


def with_text_before_calls(messages: Messages) -> Messages:
    """Gives the text beside calls a message of its own, with the thinking that led to it."""
    rewritten = []
    for message in messages:
        if "tool_calls" in message and message["content"].strip():
            rewritten.append({key: value for key, value in message.items() if key != "tool_calls"})
            rewritten.append({"role": message["role"], "content": "", "tool_calls": message["tool_calls"]})
        else:
            rewritten.append(message)
    return rewritten


def with_one_text_a_turn(messages: Messages) -> Messages:
    """Gathers what the assistant says between two messages of the user, where it says the last of it."""
    rewritten: Messages = []
    for _, group in groupby(with_text_before_calls(messages), lambda message: message["role"] == "user"):
        run = list(group)
        said = [message for message in run if message["role"] == "assistant" and "tool_calls" not in message]
        for message in run:
            if message["role"] != "assistant" or "tool_calls" in message:
                rewritten.append(message)
            elif message is said[-1]:
                rewritten.append(message | {"content": "\n\n".join(each["content"] for each in said)})
    return rewritten


def with_one_call_each(messages: Messages) -> Messages:
    """Gives each call a message, which its result follows."""
    rewritten: Messages = []
    waiting = deque(messages)
    while waiting:
        message = waiting.popleft()
        if len(message.get("tool_calls", ())) < 2:
            rewritten.append(message)
            continue
        results: dict[str, Messages] = {}
        while waiting and waiting[0]["role"] == "tool":
            results.setdefault(str(waiting[0].get("tool_call_id")), []).append(waiting.popleft())
        for call in message["tool_calls"]:
            rewritten.append(message | {"tool_calls": [call]})
            if answers := results.get(str(call.get("id"))):
                rewritten.append(answers.pop(0))
            message = {"role": message["role"], "content": ""}
        rewritten += [result for unclaimed in results.values() for result in unclaimed]
    return rewritten


def with_calls_as_text(messages: Messages, writer: CallWriter) -> Messages:
    """Calls become their message's text, as the model wrote them."""
    return [_calls_as_text(message, writer) if "tool_calls" in message else message for message in messages]


def with_results_from_user(messages: Messages) -> Messages:
    """Results in a row share one user message."""
    rewritten: Messages = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            results = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in run)
            rewritten.append({"role": "user", "content": "\n".join(results)})
        else:
            rewritten += run
    return rewritten


def with_tools_in_system(messages: Messages, tools: Sequence[Tool], writer: CallWriter) -> Messages:
    """The system message describes the tools, and how to call them."""
    if not tools:
        return messages
    functions = [json.dumps(tool.for_template()["function"], ensure_ascii=False) for tool in tools]
    instructions = _INSTRUCTIONS.format(
        functions="\n".join(functions), example=writer.write_calls([_EXAMPLE])
    )
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": instructions}, *messages]
    return [{"role": "system", "content": f"{messages[0]['content']}\n\n{instructions}"}, *messages[1:]]


def _calls_as_text(message: dict[str, Any], writer: CallWriter) -> dict[str, Any]:
    try:
        calls = writer.write_calls([call["function"] for call in message["tool_calls"]])
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError("messages", f"have a call whose arguments are not JSON: {error}") from None
    return {
        "role": message["role"],
        "content": f"{message['content']}\n{calls}" if message["content"] else calls,
    }
