"""POST /v1/chat/completions"""

import asyncio

from starlette.requests import Request
from starlette.responses import Response

from elinvar.errors import RequestError
from elinvar.frontend.assistant_message import MessageBuilder
from elinvar.frontend.chat_request import ChatRequest
from elinvar.request.events import Logprob
from elinvar.request.outputs import CompletionOutput
from elinvar.sampling import checks
from elinvar.sampling.params import MAX_TOP_LOGPROBS, SamplingParams
from elinvar.server.http import Json, read_body
from elinvar.server.protocols.openai.bodies import ChatBody
from elinvar.server.protocols.openai.replies import Reply, token_text
from elinvar.server.service import Service
from elinvar.server.structured_output import format_named
from elinvar.text.tokenizer import Tokenizer


async def chat(service: Service, http: Request) -> Response:
    body = await read_body(service, http, ChatBody)
    body.check_model(service)
    reply = await asyncio.to_thread(prepare_chat, service, body)
    return await reply.send(http)


def prepare_chat(service: Service, body: ChatBody) -> Reply:
    """Makes the request and the writers of its reply. It is slow, and belongs in a thread."""
    format_field, _ = body.structured_output()
    with format_named(format_field):
        chat_request = service.input_processor.chat(
            body.to_chat(body.messages), _params(service, body), keep_last=body.keep_last(service)
        )
    request = chat_request.request
    writers = [
        _MessageWriter(service.tokenizer, chat_request, bool(body.stream)) for _ in range(request.params.n)
    ]
    kind = "chat.completion.chunk" if body.stream else "chat.completion"
    return Reply(service, body, [request], "chatcmpl", kind, writers)


def _params(service: Service, body: ChatBody) -> SamplingParams:
    limit_field = "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens"
    max_tokens = getattr(body, limit_field)
    if max_tokens is not None:
        checks.integer(limit_field, max_tokens, 1)
    top_logprobs = checks.integer("top_logprobs", body.top_logprobs or 0, 0, MAX_TOP_LOGPROBS)
    if top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs", "needs logprobs to be true")
    return body.sampling_params(
        service, max_tokens=max_tokens, logprobs=top_logprobs if body.logprobs else None
    )


class _MessageWriter:
    """The `ChoiceWriter` of chat completions."""

    def __init__(self, tokenizer: Tokenizer, chat_request: ChatRequest, streamed: bool) -> None:
        self._tokenizer = tokenizer
        self._builder = MessageBuilder(chat_request, streamed)
        self._key = "delta" if streamed else "message"

    def write(self, part: CompletionOutput, prompt_logprobs: list[Logprob] | None) -> Json:
        choice: Json = {
            self._key: self._builder.push(part),
            "logprobs": part.logprobs and {"content": [self._with_top(score) for score in part.logprobs]},
        }
        if self._builder.call_count and part.finish_reason == "stop":
            choice["finish_reason"] = "tool_calls"
        return choice

    def _with_top(self, score: Logprob) -> Json:
        top_logprobs = [self._entry(token, logprob) for token, logprob in score.top]
        return self._entry(score.token_id, score.logprob) | {"top_logprobs": top_logprobs}

    def _entry(self, token: int, logprob: float) -> Json:
        data = list(self._tokenizer.token_bytes(token))
        return {"token": token_text(self._tokenizer, token), "logprob": logprob, "bytes": data}
