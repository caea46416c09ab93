"""Finds a form of a conversation that a template takes, and of which it leaves nothing out.

What a template drops depends on a chat's shape, so it is probed with a twin of each chat, in which every
text, call and tool is a numbered tracer. Those that are missing from its prompt choose the next form.
"""

import re
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Flag, auto
from typing import Any, Literal, TypeAlias

from elinvar.errors import RequestError
from elinvar.text.chat import rewrites
from elinvar.text.chat.formats.base import CallFormat
from elinvar.text.chat.rewrites import Messages
from elinvar.text.chat.tools import Tool

Render: TypeAlias = Callable[[Messages, Sequence[Tool]], str]
_Part: TypeAlias = Literal["system", "text", "text beside calls", "call", "some calls", "result", "tools"]


class Form(Flag):
    """The rewrites that are applied to a conversation."""

    AS_SENT = 0
    TEXT_BEFORE_CALLS = auto()
    ONE_TEXT_A_TURN = auto()
    ONE_CALL_EACH = auto()
    CALLS_AS_TEXT = auto()
    RESULTS_FROM_USER = auto()
    TOOLS_IN_SYSTEM = auto()
    ONE_SYSTEM = auto()
    PAUSE_AFTER_RESULTS = auto()
    SYSTEM_FROM_USER = auto()
    NEIGHBOURS_MERGED = auto()


_TURNS = Form.ONE_SYSTEM | Form.NEIGHBOURS_MERGED
_NO_SYSTEM = _TURNS | Form.SYSTEM_FROM_USER
_ALL_TEXT = Form.CALLS_AS_TEXT | Form.RESULTS_FROM_USER
_AFTER_REFUSALS = (
    Form.AS_SENT,
    Form.ONE_SYSTEM,
    _NO_SYSTEM,
    _TURNS,
    _TURNS | Form.PAUSE_AFTER_RESULTS,
    _TURNS | Form.PAUSE_AFTER_RESULTS | Form.ONE_TEXT_A_TURN,
    _TURNS | Form.RESULTS_FROM_USER,
    _TURNS | _ALL_TEXT,
    _NO_SYSTEM | _ALL_TEXT,
)
"""The forms to try in turn, while the template raises errors."""
_REMEDIES: dict[_Part, tuple[Form, ...]] = {
    "system": (Form.ONE_SYSTEM, _NO_SYSTEM),
    "text": (Form.NEIGHBOURS_MERGED, Form.ONE_TEXT_A_TURN, _TURNS | _ALL_TEXT),
    "text beside calls": (Form.TEXT_BEFORE_CALLS, Form.ONE_TEXT_A_TURN, Form.CALLS_AS_TEXT),
    "call": (Form.CALLS_AS_TEXT,),
    "some calls": (Form.ONE_CALL_EACH, Form.CALLS_AS_TEXT),
    "result": (Form.RESULTS_FROM_USER, _ALL_TEXT),
    "tools": (Form.TOOLS_IN_SYSTEM,),
}
_PARTS: dict[str, _Part] = {"system": "system", "tool": "result"}
_MAX_FORMS = 32
# Digits pass through every filter of a template unchanged.
_TRACER = "80417{}71408"
_TRACERS = re.compile(_TRACER.format(r"\d{9}"))


class RefusalError(Exception):
    """A template has raised an error, which is its cause."""


def render_whole(
    render: Render, call_format: CallFormat, messages: Messages, tools: Sequence[Tool], traces_tools: bool
) -> str:
    """The prompt for the first form that is whole. `render` raises `RefusalError`."""
    twin = _Twin(messages, tools, traces_tools)
    forms = deque(_AFTER_REFUSALS)
    tried: set[Form] = set()
    first_problem = None
    while forms and len(tried) < _MAX_FORMS:
        if (form := forms.popleft()) in tried:
            continue
        tried.add(form)
        try:
            prompt = render(_rewritten(messages, tools, call_format, form), tools)
        except RefusalError as refusal:
            problem = f"were refused by the model's chat template: {refusal}"
            first_problem = first_problem or RequestError("messages", problem)
            continue
        try:
            lost = twin.first_lost(
                render(_rewritten(twin.messages, twin.tools, call_format, form), twin.tools)
            )
        except RefusalError:
            return prompt  # It insists on what the texts say, so it cannot be probed.
        if lost is None:
            return prompt
        problem = f"cannot be rendered whole: the model's chat template leaves out {lost.name}"
        first_problem = first_problem or RequestError("messages", problem)
        forms.extendleft(form | remedy for remedy in reversed(_REMEDIES[lost.part]))
    assert first_problem
    raise first_problem


def _rewritten(messages: Messages, tools: Sequence[Tool], call_format: CallFormat, form: Form) -> Messages:
    steps: list[tuple[Form, Callable[[Messages], Messages]]] = [
        (Form.ONE_TEXT_A_TURN, rewrites.with_one_text_a_turn),
        (Form.TEXT_BEFORE_CALLS, rewrites.with_text_before_calls),
        (Form.ONE_CALL_EACH, rewrites.with_one_call_each),
        (Form.CALLS_AS_TEXT, lambda given: rewrites.with_calls_as_text(given, call_format)),
        (Form.RESULTS_FROM_USER, rewrites.with_results_from_user),
        (Form.AS_SENT, lambda given: call_format.fit_messages(given, tools)),
        (Form.TOOLS_IN_SYSTEM, lambda given: rewrites.with_tools_in_system(given, tools, call_format)),
        (Form.ONE_SYSTEM, rewrites.with_one_system),
        (Form.PAUSE_AFTER_RESULTS, rewrites.with_pause_after_results),
        (Form.SYSTEM_FROM_USER, rewrites.with_system_from_user),
        (Form.NEIGHBOURS_MERGED, rewrites.with_neighbours_merged),
    ]
    for needed, rewrite in steps:
        if needed in form:
            messages = rewrite(messages)
    return messages


@dataclass(frozen=True)
class _Traced:
    part: _Part
    name: str
    """What an error calls it."""


class _Twin:
    """A chat of the same shape, made of tracers. Earlier thinking has none: templates drop it on purpose."""

    def __init__(self, messages: Messages, tools: Sequence[Tool], traces_tools: bool) -> None:
        self._traced: dict[str, _Traced] = {}
        self.messages = [
            self._message(message, f"messages[{index}]") for index, message in enumerate(messages)
        ]
        self.tools = list(tools[:1])
        if tools and traces_tools:
            self.tools = [Tool("f" + self._tracer("tools", "the tools"), "A tool", {}, False)]

    def first_lost(self, prompt: str) -> _Traced | None:
        found = set(_TRACERS.findall(prompt))
        return next((traced for tracer, traced in self._traced.items() if tracer not in found), None)

    def _message(self, message: dict[str, Any], name: str) -> dict[str, Any]:
        twin = dict(message)
        if "tool_calls" in message:
            twin["tool_calls"] = [
                self._call(call, "some calls" if index else "call", f"{name}.tool_calls[{index}]")
                for index, call in enumerate(message["tool_calls"])
            ]
        if message["content"].strip():
            part = "text beside calls" if "tool_calls" in message else _PARTS.get(message["role"], "text")
            twin["content"] = self._tracer(part, f"{name}.content")
        return twin

    def _call(self, call: dict[str, Any], part: _Part, name: str) -> dict[str, Any]:
        tracer = self._tracer(part, name)
        arguments = {"a": tracer} if isinstance(call["function"]["arguments"], dict) else tracer
        return call | {"function": call["function"] | {"arguments": arguments}}

    def _tracer(self, part: _Part, name: str) -> str:
        tracer = _TRACER.format(f"{len(self._traced):09}")
        self._traced[tracer] = _Traced(part, name)
        return tracer
