"""In the sandbox: the body of POST /v1/responses, and the chat that it stands for."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import pydantic

from elinvar.errors import ContextLengthError, RequestError
from elinvar.frontend.chat_request import Chat, ChatRequest
from elinvar.frontend.fields import renamed_fields
from elinvar.sampling import checks
from elinvar.sampling.params import MAX_TOP_LOGPROBS
from elinvar.server.preparation import history
from elinvar.server.preparation.bodies import Harmless
from elinvar.server.preparation.parsing import Body, Data, parse
from elinvar.server.preparation.served_model import ServedModel
from elinvar.server.protocols.openai.bodies import Count
from elinvar.server.protocols.openai.responses.items import Transcript
from elinvar.server.protocols.openai.responses.stored_items import as_stored, whole_conversation
from elinvar.server.protocols.openai.responses.tools import Callee, Toolbox
from elinvar.server.protocols.openai.single_answer import SingleAnswerBody
from elinvar.server.serializing import Encoded, Json

INCLUDE_LOGPROBS = "message.output_text.logprobs"


class _Text(Body):
    format: Any = None
    verbosity: str | None = None


class _Reasoning(Body):
    effort: str | None = None
    context: str | None = None
    mode: str | None = None


class _CacheOptions(Body):
    prewarm: bool | None = None


@dataclass(frozen=True)
class _Conversation:
    chat: Chat
    items: list[Json]
    callees: dict[str, Callee]


class ResponseBody(SingleAnswerBody):
    UNSUPPORTED: ClassVar[Harmless] = SingleAnswerBody.UNSUPPORTED | {
        "background": (False,),
        "context_management": ([],),
        "conversation": ("",),
        "enable_response_messages": (False,),
        "moderation": (),
        "previous_input_messages": ([],),
        "prompt": ("", {}),
    }

    input: Any = None
    previous_response_id: str | None = None
    store: bool | None = None
    instructions: str | None = None
    tools: list[Json] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    text: _Text | None = None
    reasoning: _Reasoning | None = None
    max_output_tokens: Count = None
    include: list[str] | None = None
    top_logprobs: Count = None
    when_too_long: Literal["auto", "disabled"] | None = pydantic.Field(None, alias="truncation")
    prompt_cache_options: _CacheOptions | None = None
    metadata: Json | None = None
    chat_template_kwargs: Json | None = None

    def to_conversation(self, served: ServedModel) -> _Conversation:
        self.refuse_unsupported()
        reasoning = self.reasoning or _Reasoning()
        if reasoning.mode not in (None, "standard"):
            raise RequestError("reasoning.mode", 'must be "standard"')
        if self.text and self.text.verbosity not in (None, "medium"):
            served.left_out.add("text.verbosity")
        if self.input is None and not self.previous_response_id:
            raise RequestError("input", "is required")
        given = [] if self.input is None else self.input
        items, earlier = whole_conversation(served, self.previous_response_id or None, given)
        fields = [f"earlier input[{index}]" for index in range(earlier)]
        fields += [f"input[{index}]" for index in range(len(items) - earlier)]
        toolbox = Toolbox(served.left_out, self.tools, zip(items, fields, strict=True))
        transcript = Transcript(served.left_out, toolbox)
        for item, field in zip(items, fields, strict=True):
            transcript.add(item, field)
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        chat = Chat(
            system + transcript.messages,
            tool_use=toolbox.tool_use(self.tool_choice, self.parallel_tool_calls),
            template_kwargs=self.chat_template_kwargs,
            reasoning_effort=transcript.effort or reasoning.effort or self.reasoning_effort,
        )
        if reasoning.context == "current_turn":
            chat = history.without_thinking_before(chat, history.question_position(chat))
        return _Conversation(chat, items, toolbox.callees)

    def to_request(self, served: ServedModel, chat: Chat) -> ChatRequest:
        max_tokens = self.token_limit(served, least=1)
        if self.max_output_tokens is not None:
            max_tokens = checks.integer("max_output_tokens", self.max_output_tokens, 1)
        top_logprobs = checks.integer("top_logprobs", self.top_logprobs or 0, 0, MAX_TOP_LOGPROBS)
        has_logprobs = top_logprobs or INCLUDE_LOGPROBS in (self.include or ())
        only_fills_cache = self.prompt_cache_options and self.prompt_cache_options.prewarm

        def request_for(chat: Chat) -> ChatRequest:
            return self.chat_request(
                served,
                chat,
                "text.format",
                self.text and self.text.format,
                max_tokens=0 if only_fills_cache else max_tokens,
                logprobs=top_logprobs if has_logprobs else None,
            )

        try:
            return request_for(chat)
        except ContextLengthError:
            if self.when_too_long != "auto":
                raise
        return request_for(history.truncated(served, chat, max_tokens))


@dataclass(frozen=True)
class PreparedResponse:
    chat: ChatRequest
    stream: bool
    repeated: Json
    """The fields of the request that a response repeats."""
    callees: dict[str, Callee]
    stored_input: Encoded | None
    """None if the response is not to be stored."""


def read_response(served: ServedModel, data: Data, response_id: str) -> PreparedResponse:
    body = parse(served, ResponseBody, data)
    served.check_name(body.model)
    with renamed_fields({"messages": "input"}):
        conversation = body.to_conversation(served)
        chat = body.to_request(served, conversation.chat)
    stored_input = None
    if body.store is not False and served.limits.max_stored_mb:
        stored_input = Encoded(as_stored(response_id, conversation.items))
        served.spend(len(stored_input.data))
    params = chat.request.params
    repeated = {
        "instructions": Encoded(body.instructions),
        "max_output_tokens": body.max_output_tokens,
        "metadata": Encoded(body.metadata or {}),
        "parallel_tool_calls": body.parallel_tool_calls is not False,
        "previous_response_id": body.previous_response_id,
        "temperature": params.temperature,
        "top_logprobs": params.logprobs or 0,
        "top_p": params.top_p,
        "text": Encoded({"format": (body.text and body.text.format) or {"type": "text"}}),
        "tool_choice": Encoded(body.tool_choice or "auto"),
        "tools": Encoded(body.tools or []),
        "truncation": body.when_too_long or "disabled",
    }
    return PreparedResponse(chat, bool(body.stream), repeated, conversation.callees, stored_input)


def count_input_tokens(served: ServedModel, data: Data) -> int:
    body = parse(served, ResponseBody, data)
    served.check_name(body.model)
    with renamed_fields({"messages": "input"}):
        chat = body.to_conversation(served).chat
        count = history.count_tokens(served, chat)
        if count > served.max_input_tokens and body.when_too_long == "auto":
            return history.count_tokens(served, history.truncated(served, chat, None))
    return count
