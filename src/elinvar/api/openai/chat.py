"""POST /v1/chat/completions"""

import asyncio

from starlette.requests import Request
from starlette.responses import Response

from elinvar.api.http import Json, read_body
from elinvar.api.openai.bodies import ChatBody
from elinvar.api.openai.replies import Reply, token_text
from elinvar.api.service import Service
from elinvar.engine import events
from elinvar.engine.events import Logprob
from elinvar.engine.outputs import CompletionOutput
from elinvar.errors import RequestError
from elinvar.sampling import checks
from elinvar.sampling.params import MAX_ALTERNATIVES
from elinvar.text.tokenizer import Tokenizer


async def chat(service: Service, http: Request) -> Response:
    body = await read_body(service, http, ChatBody)
    body.check_model(service)
    return await (await asyncio.to_thread(prepare_chat, service, body)).send(http)


def prepare_chat(service: Service, body: ChatBody) -> Reply:
    request = _resolve(service, body)
    writers = [_MessageWriter(service.resolver.tokenizer, bool(body.stream)) for _ in range(request.params.n)]
    kind = "chat.completion.chunk" if body.stream else "chat.completion"
    return Reply(service, body, [request], "chatcmpl", kind, writers)


def _resolve(service: Service, body: ChatBody) -> events.Request:
    limit = "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens"
    max_tokens = getattr(body, limit)
    if max_tokens is not None:
        checks.integer(limit, max_tokens, 1)
    alternatives = checks.integer("top_logprobs", body.top_logprobs or 0, 0, MAX_ALTERNATIVES)
    if alternatives and not body.logprobs:
        raise RequestError("top_logprobs", "needs logprobs to be true")
    params = body.sampling_params(
        service, max_tokens=max_tokens, logprobs=alternatives if body.logprobs else None
    )
    prompt = service.encode(body.render(service, body.messages), "messages", bool(body.add_special_tokens))
    return service.request(body.truncated(service, prompt), params, "messages")


class _MessageWriter:
    def __init__(self, tokenizer: Tokenizer, streamed: bool) -> None:
        self._tokenizer = tokenizer
        self._field = "delta" if streamed else "message"
        self._opening = {"role": "assistant"}

    def write(self, part: CompletionOutput, prompt_logprobs: list[Logprob] | None) -> Json:
        opening, self._opening = self._opening, {}
        logprobs = part.logprobs and {"content": [self._with_alternatives(score) for score in part.logprobs]}
        return {self._field: opening | {"content": part.text}, "logprobs": logprobs}

    def _with_alternatives(self, score: Logprob) -> Json:
        return self._entry(score.token_id, score.logprob) | {
            "top_logprobs": [self._entry(*top) for top in score.top]
        }

    def _entry(self, token: int, logprob: float) -> Json:
        data = list(self._tokenizer.token_bytes(token))
        return {"token": token_text(self._tokenizer, token), "logprob": logprob, "bytes": data}
