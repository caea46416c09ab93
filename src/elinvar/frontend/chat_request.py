"""A chat in no protocol's words, and the request that the input processor makes of it."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

from elinvar.errors import RequestError
from elinvar.request.request import Request
from elinvar.text.chat.messages import Message
from elinvar.text.chat.reply import ReplySpec
from elinvar.text.chat.template import ChatTemplate, Hide
from elinvar.text.chat.tools import ToolUse

Conversation: TypeAlias = Sequence[Message]


@dataclass(frozen=True)
class Chat:
    """Messages in the form of Chat Completions, with all else that decides their prompt."""

    messages: Conversation
    tool_use: ToolUse = field(default_factory=ToolUse)
    template_kwargs: Mapping[str, Any] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    """The last message is the start of the reply."""
    add_special_tokens: bool = False
    plain_reply: bool = False
    """The reply is not parsed, so thinking is ordinary text, which a format binds too."""
    reasoning_effort: str | None = None
    documents: Sequence[Mapping[str, Any]] = ()
    """Sources to answer from, for a template that has a place for them."""

    def render(self, template: ChatTemplate, hide: Hide) -> str:
        tools = self.tool_use.shown
        variables = {} if self.reasoning_effort is None else template.efforts.variables(self.reasoning_effort)
        if self.documents:
            if not re.search(r"\bdocuments\b", template.source):
                raise RequestError(
                    "documents", "have no place in this model's template; put them in a message"
                )
            variables["documents"] = self.documents
        variables.update(self.template_kwargs or {})
        if self.continue_final_message:
            return template.render_continued(self.messages, variables, tools, hide)
        return template.render(self.messages, self.add_generation_prompt, variables, tools, hide)


@dataclass(frozen=True)
class ChatRequest:
    """A request, and how its reply is to be parsed."""

    request: Request
    reply_spec: ReplySpec

    def call_id(self, seed: int, index: int) -> str:
        """The id of a sample's call. It is a function of the request, and differs from turn to turn."""
        digest = self._prompt_digest.copy()
        digest.update(f"{seed}, {index})".encode())
        return "call_" + digest.hexdigest()[:24]

    @cached_property
    def _prompt_digest(self) -> "hashlib._Hash":
        return hashlib.sha256(f"({list(self.request.prompt)}, ".encode())


def reply_spec(template: ChatTemplate, chat: Chat, prompt: str, is_structured: bool) -> ReplySpec:
    prompt = prompt.rstrip()
    thinking = template.thinking_format
    channels = template.channel_format
    if thinking and (chat.continue_final_message or (prompt.endswith(thinking.end) and not channels)):
        thinking = None  # The prompt is past it.
    return ReplySpec(
        thinking=thinking,
        thinking_has_begun=thinking is not None and prompt.endswith(thinking.start),
        calls=template.call_format if chat.tool_use.callable else None,
        tools={tool.name: tool for tool in chat.tool_use.callable},
        is_structured=is_structured,
        channels=channels,
    )
