"""POST /v1/completions"""

import asyncio
from typing import Any

from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from elinvar.errors import RequestError
from elinvar.frontend.inputs import Prompt
from elinvar.request.events import Logprob
from elinvar.request.outputs import CompletionOutput
from elinvar.request.request import Request
from elinvar.sampling import checks
from elinvar.sampling.params import SamplingParams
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
    reply = await asyncio.to_thread(prepare_completion, service, body)
    return await reply.send(http)


def prepare_completion(service: Service, body: CompletionBody) -> Reply:
    """Makes the requests and the writers of their reply. It is slow, and belongs in a thread."""
    format_field, _ = body.structured_output()
    with format_named(format_field):
        params = _params(service, body)
        prompts = _as_batch(body.prompt)
        service.check_batch("prompt", len(prompts), params.n)
        requests = [
            service.input_processor.completion(
                prompt,
                params,
                add_special_tokens=body.add_special_tokens is not False,
                keep_last=body.keep_last(service),
                allow_empty=True,
            )
            for prompt in prompts
        ]
    writers = []
    for prompt, request in zip(prompts, requests, strict=True):
        echo = _echo(service, body, prompt, request) if body.echo else None
        writers += [_TextWriter(service.tokenizer, request, echo) for _ in range(params.n)]
    return Reply(service, body, requests, "cmpl", "text_completion", writers)


def _params(service: Service, body: CompletionBody) -> SamplingParams:
    max_tokens = body.max_tokens
    if max_tokens is None:
        max_tokens = service.input_processor.params().max_tokens or _DEFAULT_MAX_TOKENS
    may_only_score = body.echo or body.prompt_logprobs is not None
    checks.integer("max_tokens", max_tokens, 0 if may_only_score else 1)
    prompt_logprobs = body.logprobs if body.echo and body.logprobs is not None else body.prompt_logprobs
    return body.sampling_params(
        service, max_tokens=max_tokens, logprobs=body.logprobs, prompt_logprobs=prompt_logprobs
    )


def _echo(service: Service, body: CompletionBody, prompt: Prompt, request: Request) -> str:
    """The prompt as it was sent, if it was a text and is whole. Otherwise, its tokens' text."""
    if isinstance(prompt, str):
        if len(request.prompt) != body.keep_last(service):
            return prompt
        whole = service.input_processor.encode(
            prompt, add_special_tokens=body.add_special_tokens is not False
        )
        if len(whole) == len(request.prompt):
            return prompt
    return decode(service.tokenizer, request.prompt)


def _as_batch(prompt: object) -> list[Any]:
    if not isinstance(prompt, str | list):
        raise RequestError("prompt", "must be a string, a list of token ids, or a list of either")
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        return prompt
    return [prompt]


class _TextWriter:
    """The `ChoiceWriter` of completions. Its first part begins with the `echo`."""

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
        ids = part.token_ids
        offsets = []
        scores: list[Logprob | None] = list(part.logprobs or ())
        for token in ids:
            offsets.append(self._offset)
            self._offset += len(self._detokenizer.push(token))
        if echo is not None:
            ids = [*self._request.prompt, *ids]
            scores = [None, *(prompt_logprobs or ()), *scores]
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
        """Where each token starts, counted back from the end: the tokenizer may have added a first one."""
        detokenizer = Detokenizer(self._tokenizer, skip_special_tokens=False)
        starts = []
        length = 0
        for token in self._request.prompt:
            starts.append(length)
            length += len(detokenizer.push(token))
        added = max(0, length - len(echo))
        return [max(0, start - added) for start in starts]
