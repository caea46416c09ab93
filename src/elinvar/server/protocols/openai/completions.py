"""POST /v1/completions"""

import asyncio
from typing import Any

from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from elinvar.errors import RequestError
from elinvar.request.events import Logprob
from elinvar.request.outputs import CompletionOutput
from elinvar.request.request import Request
from elinvar.sampling import checks
from elinvar.server.http import Json, read_body
from elinvar.server.protocols.openai.bodies import CompletionBody
from elinvar.server.protocols.openai.replies import Reply, token_text
from elinvar.server.service import Service
from elinvar.server.structured_output import format_named
from elinvar.text.detokenizer import Detokenizer, decode
from elinvar.text.tokenizer import Tokenizer

_DEFAULT_MAX_TOKENS = 16


async def complete(service: Service, http: HttpRequest) -> Response:
    body = await read_body(service, http, CompletionBody)
    body.check_model(service)
    return await (await asyncio.to_thread(prepare_completion, service, body)).send(http)


def prepare_completion(service: Service, body: CompletionBody) -> Reply:
    with format_named(body.format()[0]):
        requests, echoes = _resolve(service, body)
    tokenizer = service.input_processor.tokenizer
    writers = [
        _TextWriter(tokenizer, request, echo)
        for request, echo in zip(requests, echoes, strict=True)
        for _ in range(request.params.n)
    ]
    return Reply(service, body, requests, "cmpl", "text_completion", writers)


def _resolve(service: Service, body: CompletionBody) -> tuple[list[Request], list[str | None]]:
    input_processor = service.input_processor
    max_tokens = body.max_tokens
    if max_tokens is None:
        max_tokens = input_processor.params().max_tokens or _DEFAULT_MAX_TOKENS
    checks.integer("max_tokens", max_tokens, 0 if body.echo or body.prompt_logprobs is not None else 1)
    scores_prompt = body.logprobs if body.echo and body.logprobs is not None else body.prompt_logprobs
    params = body.sampling_params(
        service, max_tokens=max_tokens, logprobs=body.logprobs, prompt_logprobs=scores_prompt
    )

    prompts = _as_batch(body.prompt)
    service.check_batch("prompt", len(prompts), params.n)
    requests: list[Request] = []
    echoes: list[str | None] = []
    for prompt in prompts:
        whole = service.encode(prompt, "prompt", body.add_special_tokens is not False)
        ids = body.truncated(service, whole)
        requests.append(service.request(ids, params, "prompt", raw=True))
        as_sent = isinstance(prompt, str) and ids == whole
        echoes.append(
            None if not body.echo else prompt if as_sent else decode(input_processor.tokenizer, ids)
        )
    return requests, echoes


def _as_batch(prompt: object) -> list[Any]:
    if not isinstance(prompt, str | list):
        raise RequestError("prompt", "must be a string, a list of token ids, or a list of either")
    return prompt if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list) else [prompt]


class _TextWriter:
    def __init__(self, tokenizer: Tokenizer, request: Request, echo: str | None) -> None:
        self._tokenizer = tokenizer
        self._request = request
        self._echo = echo
        self._offset = len(echo or "")
        self._detokenizer = Detokenizer(tokenizer, request.params.skip_special_tokens, request.prompt)

    def write(self, part: CompletionOutput, prompt_logprobs: list[Logprob] | None) -> Json:
        echo, self._echo = self._echo, None
        text = (echo or "") + part.text
        if self._request.params.logprobs is None:
            return {"text": text, "logprobs": None}
        ids, offsets = part.token_ids, []
        scores: list[Logprob | None] = list(part.logprobs or ())
        for token in ids:
            offsets.append(self._offset)
            self._offset += len(self._detokenizer.push(token))
        if echo is not None:
            ids, scores = [*self._request.prompt, *ids], [None, *(prompt_logprobs or ()), *scores]
            offsets = self._prompt_offsets(echo) + offsets
        logprobs = {
            "tokens": [token_text(self._tokenizer, token) for token in ids],
            "token_logprobs": [score and score.logprob for score in scores],
            "top_logprobs": [score and self._by_text(score) for score in scores],
            "text_offset": offsets,
        }
        return {"text": text, "logprobs": logprobs}

    def _by_text(self, score: Logprob) -> dict[str, float]:
        top: dict[str, float] = {}
        for token, logprob in (*score.top, (score.token_id, score.logprob)):
            top.setdefault(token_text(self._tokenizer, token), logprob)
        return top

    def _prompt_offsets(self, echo: str) -> list[int]:
        """Counted back from the end, since the tokenizer may have put a token before the text."""
        detokenizer = Detokenizer(self._tokenizer, skip_special_tokens=False)
        starts, length = [], 0
        for token in self._request.prompt:
            starts.append(length)
            length += len(detokenizer.push(token))
        added = max(0, length - len(echo))
        return [max(0, start - added) for start in starts]
