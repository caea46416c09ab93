"""The envelope of a reply, streamed or whole, and of an error."""

import time
import uuid
from collections.abc import AsyncGenerator, Sequence
from typing import Protocol

from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from elinvar.frontend.subscription import Subscription
from elinvar.request.events import Logprob
from elinvar.request.outputs import CompletionOutput, RequestOutput, as_part
from elinvar.request.request import Request
from elinvar.server.errors import ApiError, raise_if_failed
from elinvar.server.http import EventStream, Json, collect, json_response, sse
from elinvar.server.protocols.openai.bodies import GenerationBody, StreamOptions
from elinvar.server.service import Service
from elinvar.text.tokenizer import Tokenizer

# A backlog goes out in pieces, so that a client that reads slowly holds little of it as JSON.
_WRITE_BYTES = 1 << 16
_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}


class ChoiceWriter(Protocol):
    """Writes the fields of one choice that differ between routes."""

    def write(self, part: CompletionOutput, prompt_logprobs: list[Logprob] | None) -> Json:
        """The fields for the choice's next part, which is one token or the whole sample."""


def error_json(error: ApiError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "server_error")
    return {"error": {"message": error.message, "type": kind, "param": error.field, "code": error.status}}


def render_error(error: ApiError) -> Response:
    return json_response(error_json(error), error.status)


class Reply:
    """Submits requests and answers with their choices.

    Choice `position * n + sample` is written by the writer at that index.
    """

    def __init__(
        self,
        service: Service,
        body: GenerationBody,
        requests: list[Request],
        id_prefix: str,
        kind: str,
        writers: Sequence[ChoiceWriter],
    ) -> None:
        self.requests = requests
        self._service = service
        self._body = body
        self._writers = writers
        self._begun: set[int] = set()
        self._envelope = {
            "id": f"{id_prefix}-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": service.name,
            "system_fingerprint": service.info.fingerprint,
        }

    async def send(self, http: HttpRequest) -> Response:
        subscription = self._service.submit(
            self.requests, "openai", str(self._envelope["id"]), bool(self._body.stream)
        )
        if self._body.stream:
            return EventStream(self._service, subscription, self._chunks(subscription))
        return json_response(self.whole(await collect(http, subscription)))

    def whole(self, outputs: list[RequestOutput]) -> Json:
        choices = [
            self._choice(at, output, sample) for at, output in enumerate(outputs) for sample in output.outputs
        ]
        return self._envelope | {"choices": choices, "usage": _usage(outputs)}

    async def _chunks(self, subscription: Subscription) -> AsyncGenerator[bytes, None]:
        options = self._body.stream_options or StreamOptions()
        outputs = subscription.outputs
        unsent = b""
        generated = 0
        try:
            async for arrived in subscription:
                for position, event in arrived:
                    raise_if_failed(event)
                    choice = self._choice(position, outputs[position], as_part(event))
                    chunk = self._envelope | {"choices": [choice]}
                    if event.token_id is not None:
                        generated += 1
                    if options.continuous_usage_stats:
                        chunk["usage"] = _usage(outputs, generated)
                    unsent += sse(chunk)
                    if len(unsent) > _WRITE_BYTES:
                        yield unsent
                        unsent = b""
                yield unsent
                unsent = b""
            if options.include_usage:
                unsent = sse(self._envelope | {"choices": [], "usage": _usage(outputs)})
        except ApiError as error:
            unsent += sse(error_json(error))
        yield unsent + b"data: [DONE]\n\n"

    def _choice(self, position: int, output: RequestOutput, part: CompletionOutput) -> Json:
        index = position * len(output.outputs) + part.index
        choice = {"index": index} | self._writers[index].write(part, output.prompt_logprobs)
        choice.setdefault("finish_reason", part.finish_reason)
        choice |= {"stop_reason": part.stop_reason, "seed": part.seed}
        if self._body.return_token_ids:
            choice["token_ids"] = part.token_ids
        if index not in self._begun:
            self._begun.add(index)
            if self._body.return_token_ids:
                choice["prompt_token_ids"] = output.prompt_token_ids
            if self._body.prompt_logprobs is not None:
                tokenizer = self._service.tokenizer
                choice["prompt_logprobs"] = [
                    None,
                    *(_by_id(tokenizer, score) for score in output.prompt_logprobs or ()),
                ]
        return choice


def token_text(tokenizer: Tokenizer, token: int) -> str:
    """A token's text. Part of a character is spelled in bytes, as OpenAI does, so no two look alike."""
    data = tokenizer.token_bytes(token)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _by_id(tokenizer: Tokenizer, score: Logprob) -> Json:
    """One position of `prompt_logprobs`, in vLLM's form."""
    ranks = {token: rank for rank, (token, _) in enumerate(score.top, 1)}
    return {
        str(token): {
            "logprob": logprob,
            "rank": ranks.get(token),
            "decoded_token": token_text(tokenizer, token),
        }
        for token, logprob in ((score.token_id, score.logprob), *score.top)
    }


def _usage(outputs: list[RequestOutput], generated: int | None = None) -> Json:
    prompt = sum(len(output.prompt_token_ids) for output in outputs)
    if generated is None:
        generated = sum(len(sample.token_ids) for output in outputs for sample in output.outputs)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": generated,
        "total_tokens": prompt + generated,
        "prompt_tokens_details": {"cached_tokens": sum(output.num_cached_tokens for output in outputs)},
    }
