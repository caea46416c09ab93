"""The request's body, and the chat that it stands for."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

from elinvar.errors import RequestError
from elinvar.frontend.chat_request import Chat, ChatRequest
from elinvar.frontend.fields import renamed_fields
from elinvar.sampling import checks
from elinvar.server.preparation import history
from elinvar.server.preparation.bodies import Harmless, ModelBody
from elinvar.server.preparation.parsing import Body, Data, parse
from elinvar.server.preparation.served_model import ServedModel
from elinvar.server.protocols.anthropic.context_edits import ContextManagement, edited
from elinvar.server.protocols.anthropic.messages import Message, chat_messages
from elinvar.server.protocols.anthropic.tools import ToolChoice, tool_use
from elinvar.server.protocols.openai.bodies import Count
from elinvar.server.protocols.openai.single_answer import SingleAnswerBody
from elinvar.server.serializing import Json


class _Thinking(Body):
    type: str
    budget_tokens: Any = None


class _OutputConfig(Body):
    effort: str | None = None
    format: Any = None
    task_budget: Any = None


class PromptBody(ModelBody):
    """The fields that decide the prompt, which are all that counting tokens needs."""

    UNSUPPORTED: ClassVar[Harmless] = {"container": (), "mcp_servers": ([],), "thread": ()}

    messages: list[Message]
    system: Any = None
    tools: list[Json] | None = None
    tool_choice: ToolChoice | None = None
    thinking: _Thinking | None = None
    output_config: _OutputConfig | None = None
    context_management: ContextManagement | None = None
    chat_template_kwargs: Json | None = None

    def to_chat(self, served: ServedModel) -> tuple[Chat, list[Json]]:
        """The chat, and the reports of the context's edits."""
        self.refuse_unsupported()
        if self.output_config and self.output_config.task_budget is not None:
            raise RequestError("output_config.task_budget", "is not supported")
        thinks = self.thinking is not None and self.thinking.type != "disabled"
        chat = Chat(
            chat_messages(served.left_out, self.system, self.messages),
            tool_use=tool_use(
                served.left_out, self.tools or [], self.tool_choice or ToolChoice(), self.messages
            ),
            template_kwargs={"enable_thinking": thinks} | (self.chat_template_kwargs or {}),
            continue_final_message=bool(self.messages) and self.messages[-1].role == "assistant",
            reasoning_effort="none" if self.thinking and not thinks else self._effort(),
        )
        return edited(served, chat, self.context_management.edits if self.context_management else ())

    def _effort(self) -> str | None:
        """The last one that a message sets, or else the request's."""
        configs = [self.output_config, *(message.output_config for message in self.messages)]
        return next((config.effort for config in reversed(configs) if config and config.effort), None)


@dataclass(frozen=True)
class PreparedMessage:
    chat: ChatRequest
    stream: bool
    applied_edits: list[Json] | None
    """None unless the request has `context_management`."""


class MessagesBody(PromptBody, SingleAnswerBody):
    UNSUPPORTED: ClassVar[Harmless] = {
        **SingleAnswerBody.UNSUPPORTED,
        **PromptBody.UNSUPPORTED,
        "compaction": (),
        "resumption": ({"type": "disabled"},),
    }

    max_tokens: Count
    stop_sequences: Any = None
    output_format: Any = None

    def prepared(self, served: ServedModel) -> PreparedMessage:
        # 0 only fills the prefix cache.
        settings: Json = {"max_tokens": checks.integer("max_tokens", self.max_tokens, 0)}
        if self.thinking and (budget := self.thinking.budget_tokens) is not None:
            settings["thinking_token_budget"] = checks.integer("thinking.budget_tokens", budget, 0)
        if self.stop_sequences is not None:
            if self.stop:
                raise RequestError("stop", "cannot be combined with stop_sequences")
            settings["stop"] = self.stop_sequences
        output_format = (self.output_config and self.output_config.format) or self.output_format
        chat, applied_edits = self.to_chat(served)
        chat = replace(chat, reasoning_effort=chat.reasoning_effort or self.reasoning_effort)
        with renamed_fields({} if self.stop else {"stop": "stop_sequences"}):
            request = self.chat_request(served, chat, "output_config.format", output_format, **settings)
        return PreparedMessage(request, bool(self.stream), applied_edits if self.context_management else None)


def read_messages(served: ServedModel, data: Data) -> PreparedMessage:
    body = parse(served, MessagesBody, data)
    served.check_name(body.model)
    return body.prepared(served)


def count_tokens(served: ServedModel, data: Data) -> int:
    body = parse(served, PromptBody, data)
    served.check_name(body.model)
    chat, _ = body.to_chat(served)
    return history.count_tokens(served, chat)
