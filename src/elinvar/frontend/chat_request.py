"""A chat in no protocol's words, and the request that the input processor makes of it."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

from elinvar.request.request import Request
from elinvar.text.chat.messages import Message
from elinvar.text.chat.reply import ReplySpec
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
