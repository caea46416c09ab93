"""The body of POST /v1/responses, and the chat that it stands for."""

from dataclasses import dataclass
from typing import Any, ClassVar

from elinvar.errors import RequestError
from elinvar.frontend.chat_request import Chat, ChatRequest
from elinvar.frontend.fields import renamed_fields
from elinvar.sampling import checks
from elinvar.server.preparation.bodies import Harmless, ModelBody
from elinvar.server.preparation.parsing import Body, Data, parse
from elinvar.server.preparation.served_model import ServedModel
from elinvar.server.preparation.structured_output import format_named, format_settings
from elinvar.server.protocols.openai.bodies import ThinkingBudgetFields
from elinvar.server.serializing import Encoded, Json
from elinvar.text.chat.messages import add_thinking, text_of
from elinvar.text.chat.tools import read_tools

_STORED = ("previous_response_id", "conversation", "prompt", "store", "background")
_SAME_AS_PARAMS = ("temperature", "top_p", "top_k", "seed", "cache_salt")


class _Text(Body):
    format: Any = None


class _Reasoning(Body):
    effort: str | None = None


class ResponseBody(ModelBody, ThinkingBudgetFields):
    UNSUPPORTED: ClassVar[Harmless] = {"top_logprobs": (0,), "truncation": ("disabled",)}

    input: Any
    instructions: str | None = None
    tools: list[Json] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    text: _Text | None = None
    reasoning: _Reasoning | None = None
    max_output_tokens: Any = None
    temperature: Any = None
    top_p: Any = None
    stream: bool | None = None
    metadata: Json | None = None
    top_k: Any = None
    seed: Any = None
    cache_salt: Any = None
    chat_template_kwargs: Json | None = None

    def to_request(self, served: ServedModel) -> ChatRequest:
        self.refuse_unsupported()
        for name in _STORED:
            if (self.model_extra or {}).get(name):
                raise RequestError(
                    name, "needs stored responses, which are not supported; send the history as input"
                )
        if self.max_output_tokens is not None:
            checks.integer("max_output_tokens", self.max_output_tokens, 1)
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        chat = Chat(
            system + _messages(self.input),
            tool_use=read_tools(self.tools, self.tool_choice, self.parallel_tool_calls),
            template_kwargs=self.chat_template_kwargs,
            reasoning_effort=self.reasoning.effort if self.reasoning else None,
        )
        settings = {name: getattr(self, name) for name in _SAME_AS_PARAMS}
        settings["thinking_token_budget"] = self.thinking_budget()
        settings |= format_settings("text.format", self.text and self.text.format)
        with format_named("text.format"), renamed_fields({"messages": "input"}):
            params = served.input_processor.params(**settings, max_tokens=self.max_output_tokens)
            return served.input_processor.chat(chat, params)


@dataclass(frozen=True)
class PreparedResponse:
    chat: ChatRequest
    stream: bool
    repeated: Json
    """The fields of the request that a response repeats."""


def read_response(served: ServedModel, data: Data) -> PreparedResponse:
    body = parse(served, ResponseBody, data)
    served.check_name(body.model)
    chat = body.to_request(served)
    repeated = {
        "instructions": Encoded(body.instructions),
        "max_output_tokens": body.max_output_tokens,
        "metadata": Encoded(body.metadata or {}),
        "parallel_tool_calls": body.parallel_tool_calls is not False,
        "store": False,
        "temperature": chat.request.params.temperature,
        "top_p": chat.request.params.top_p,
        "text": Encoded({"format": (body.text and body.text.format) or {"type": "text"}}),
        "tool_choice": Encoded(body.tool_choice or "auto"),
        "tools": Encoded(body.tools or []),
    }
    return PreparedResponse(chat, bool(body.stream), repeated)


def _messages(items: object) -> list[Json]:
    """The chat's messages. A reply's thinking, text and calls are separate items, but one message."""
    if isinstance(items, str):
        return [{"role": "user", "content": items}]
    messages: list[Json] = []

    def reply(extends_text: bool = False) -> Json:
        """The assistant's message that the next item belongs to."""
        follows_reply = messages and messages[-1]["role"] == "assistant"
        if not follows_reply or (messages[-1].get("content") and not extends_text):
            messages.append({"role": "assistant"})
        return messages[-1]

    for index, item in enumerate(checks.items("input", items)):
        field = f"input[{index}]"
        match item:
            case {
                "type": "function_call",
                "call_id": str(call_id),
                "name": str(name),
                "arguments": str(arguments),
            }:
                call = {"id": call_id, "function": {"name": name, "arguments": arguments}}
                reply(extends_text=True).setdefault("tool_calls", []).append(call)
            case {"type": "function_call_output", "call_id": str(call_id), "output": output}:
                messages.append(
                    {"role": "tool", "tool_call_id": call_id, "content": text_of(output, f"{field}.output")}
                )
            case {"type": "reasoning"}:
                add_thinking(reply(), text_of(item.get("content") or item.get("summary"), field))
            case {"role": "assistant", "content": content}:
                reply()["content"] = text_of(content, f"{field}.content")
            case {"role": "system" | "developer" | "user" as role, "content": content}:
                messages.append({"role": role, "content": text_of(content, f"{field}.content")})
            case {"type": "item_reference"}:
                raise RequestError(field, "refers to a stored response, which is not supported")
            case _:
                raise RequestError(field, "must be a message, reasoning, a function call or its output")
    return messages
