"""POST /v1/chat/completions"""

from functools import partial

from starlette.requests import Request
from starlette.responses import Response

from elinvar.frontend.answers import Answer, Part
from elinvar.frontend.assistant_message import MessageBuilder
from elinvar.server.http import prepare
from elinvar.server.protocols.openai.reading import PreparedChat, read_chat
from elinvar.server.protocols.openai.replies import Reply, logprob_json, token_spelling
from elinvar.server.serializing import Json, lazy
from elinvar.server.service import Service
from elinvar.text.tokenizer import Tokenizer


async def chat(service: Service, http: Request) -> Response:
    return await chat_reply(service, await prepare(service, http, read_chat)).send(http)


def chat_reply(service: Service, prepared: PreparedChat) -> Reply:
    return Reply(
        service,
        prepared.options,
        [prepared.chat.request],
        id_prefix="chatcmpl",
        kind="chat.completion.chunk" if prepared.options.stream else "chat.completion",
        new_writer=lambda position: _MessageWriter(service.model.tokenizer, prepared),
        heading={} if prepared.prompt_text is None else {"prompt_text": prepared.prompt_text},
    )


class _MessageWriter:
    """The `ChoiceWriter` of chat completions."""

    def __init__(self, tokenizer: Tokenizer, prepared: PreparedChat) -> None:
        self._score = partial(logprob_json, tokenizer, token_spelling(tokenizer, prepared.options))
        self._shows_thinking = prepared.shows_thinking
        self._builder = MessageBuilder(prepared.chat, prepared.options.stream)
        self._key = "delta" if prepared.options.stream else "message"

    def write(self, part: Part, answer: Answer) -> Json:
        message = self._builder.push(part)
        if not self._shows_thinking:
            message.pop("reasoning_content", None)
        choice: Json = {self._key: message, "logprobs": None}
        if part.logprobs:
            choice["logprobs"] = {"content": lazy(map(self._score, part.logprobs), len(part.logprobs))}
        if self._builder.call_count and part.finish_reason == "stop":
            choice["finish_reason"] = "tool_calls"
        return choice
