"""The request's body, and the chat that it stands for."""

import json
from collections.abc import Iterator
from typing import Any, ClassVar, Literal

from elinvar.errors import RequestError
from elinvar.frontend.chat_request import Chat, ChatRequest
from elinvar.frontend.fields import renamed_fields
from elinvar.sampling import checks
from elinvar.server.preparation.bodies import Harmless, ModelBody
from elinvar.server.preparation.parsing import Body, Data, parse
from elinvar.server.preparation.served_model import ServedModel
from elinvar.server.preparation.structured_output import format_named, format_settings
from elinvar.server.serializing import Json
from elinvar.text.chat.messages import add_thinking, text_of
from elinvar.text.chat.tools import Tool, ToolUse

_SAME_AS_PARAMS = ("temperature", "top_k", "top_p", "seed", "cache_salt")


class _Message(Body):
    role: Literal["user", "assistant", "system"]
    content: Any


class _ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Thinking(Body):
    type: str
    budget_tokens: Any = None


class _OutputConfig(Body):
    effort: str | None = None
    format: Any = None


class PromptBody(ModelBody):
    """The fields that decide the prompt, which are all that counting tokens needs."""

    UNSUPPORTED: ClassVar[Harmless] = {"container": (), "mcp_servers": ([],)}

    messages: list[_Message]
    system: Any = None
    tools: list[Json] | None = None
    tool_choice: _ToolChoice | None = None
    thinking: _Thinking | None = None
    output_config: _OutputConfig | None = None
    chat_template_kwargs: Json | None = None

    def to_chat(self) -> Chat:
        self.refuse_unsupported()
        messages: list[Json] = []
        if self.system:
            messages.append({"role": "system", "content": text_of(self.system, "system")})
        for index, message in enumerate(self.messages):
            messages += _translate(message, f"messages[{index}].content")
        thinks = self.thinking is not None and self.thinking.type != "disabled"
        effort = self.output_config.effort if self.output_config else None
        return Chat(
            messages,
            tool_use=self._tool_use(),
            template_kwargs={"enable_thinking": thinks} | (self.chat_template_kwargs or {}),
            continue_final_message=bool(self.messages) and self.messages[-1].role == "assistant",
            reasoning_effort="none" if self.thinking and not thinks else effort,
        )

    def _tool_use(self) -> ToolUse:
        tools = []
        for index, entry in enumerate(self.tools or ()):
            if entry.get("type") not in (None, "custom"):
                raise RequestError(
                    f"tools[{index}]",
                    f"has the type {str(entry['type'])[:40]!r}; only tools with an input_schema are "
                    "supported",
                )
            tools.append(Tool.read(f"tools[{index}]", entry, "input_schema"))
        choice = self.tool_choice or _ToolChoice()
        mode = "required" if choice.type in ("any", "tool") else choice.type
        name = (choice.name or "") if choice.type == "tool" else None
        return ToolUse.of(tools, mode, name, parallel=not choice.disable_parallel_tool_use)


class MessagesBody(PromptBody):
    max_tokens: Any
    stop_sequences: Any = None
    temperature: Any = None
    top_k: Any = None
    top_p: Any = None
    output_format: Any = None
    stream: bool | None = None
    seed: Any = None
    cache_salt: Any = None

    def to_request(self, served: ServedModel) -> ChatRequest:
        settings = {name: getattr(self, name) for name in _SAME_AS_PARAMS}
        output_format = (self.output_config and self.output_config.format) or self.output_format
        settings |= format_settings("output_config.format", output_format)
        max_tokens = checks.integer("max_tokens", self.max_tokens, 1)
        if self.thinking and (budget := self.thinking.budget_tokens) is not None:
            settings["thinking_token_budget"] = checks.integer("thinking.budget_tokens", budget, 0)
        with format_named("output_config.format"), renamed_fields({"stop": "stop_sequences"}):
            chat = self.to_chat()
            params = served.input_processor.params(
                **settings, max_tokens=max_tokens, stop=self.stop_sequences
            )
            return served.input_processor.chat(chat, params)


def read_messages(served: ServedModel, data: Data) -> tuple[ChatRequest, bool]:
    """The request, and whether it is streamed."""
    body = parse(served, MessagesBody, data)
    served.check_name(body.model)
    return body.to_request(served), bool(body.stream)


def count_tokens(served: ServedModel, data: Data) -> int:
    body = parse(served, PromptBody, data)
    served.check_name(body.model)
    return len(served.input_processor.encode_chat(body.to_chat()))


def _translate(message: _Message, field: str) -> Iterator[Json]:
    """The chat's messages for one of Anthropic's. Each tool result becomes a message of its own."""
    blocks = [message.content] if isinstance(message.content, str) else checks.items(field, message.content)
    own: Json = {"role": message.role}
    texts = []
    has_results = False
    for block in blocks:
        match block:
            case {"type": "tool_use", "id": str(call_id), "name": str(name), "input": dict(arguments)}:
                call = {"id": call_id, "function": {"name": name, "arguments": json.dumps(arguments)}}
                own.setdefault("tool_calls", []).append(call)
            case {"type": "tool_result", "tool_use_id": str(call_id), **result}:
                has_results = True
                text = text_of(result.get("content"), field)
                if result.get("is_error"):
                    text = "Error: " + text
                yield {"role": "tool", "tool_call_id": call_id, "content": text}
            case {"type": "thinking", "thinking": str(thinking)}:
                add_thinking(own, thinking)
            case {"type": "redacted_thinking"}:
                pass
            case _:
                texts.append(block)
    if texts or not has_results:
        yield own | {"content": text_of(texts, field)}
