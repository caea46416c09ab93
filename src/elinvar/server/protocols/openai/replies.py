"""The envelope of a reply, streamed or whole, and of an error."""

import time
import uuid
from collections.abc import AsyncGenerator, Callable
from functools import partial
from itertools import chain
from typing import Protocol

from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from elinvar.frontend.answers import Answer, Part
from elinvar.frontend.subscription import Arrived
from elinvar.request.events import Logprob
from elinvar.request.outputs import as_part
from elinvar.request.request import Request
from elinvar.server.errors import ApiError, ContextFull
from elinvar.server.generation import Generation
from elinvar.server.http import EventStream, collect, json_response, whole_response
from elinvar.server.protocols.openai.reading import ReplyOptions
from elinvar.server.serializing import Json, LazyList, Pieces, json_pieces, scalars, sse
from elinvar.server.service import Service
from elinvar.text.tokenizer import Tokenizer

_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}


class ChoiceWriter(Protocol):
    """Writes the fields of one choice that differ between routes."""

    def write(self, part: Part, answer: Answer) -> Json:
        """The fields for the choice's next part, which is one token or the whole sample."""


def error_json(error: ApiError) -> Json:
    """An error that clients act on has OpenAI's code. Any other has its status, as in vLLM."""
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "server_error")
    message = error.message
    code: str | int = "rate_limit_exceeded" if error.status == 429 else error.status
    if isinstance(error, ContextFull):
        # Agents look for this code, or for these words, and then shorten their history.
        code = "context_length_exceeded"
        message = f"This model's maximum context length is {error.limit} tokens. However, {message}"
    return {"error": {"message": message, "type": kind, "param": error.field, "code": code}}


def render_error(error: ApiError) -> Response:
    return json_response(error_json(error), error.status)


class Reply:
    """Submits requests and answers with their choices. Choice `position * n + sample` has its own writer."""

    def __init__(
        self,
        service: Service,
        options: ReplyOptions,
        requests: list[Request],
        id_prefix: str,
        kind: str,
        new_writer: Callable[[int], ChoiceWriter],
        heading: Json | None = None,
    ) -> None:
        """`new_writer` takes a request's position.

        A chat has a `heading`: fields for the top level of the reply, or of its first chunk. What the choices
        say about the prompt joins them, since vLLM has it there.
        """
        self.requests = requests
        self._service = service
        self._options = options
        self._new_writer = new_writer
        self._heading = heading
        self._writers: dict[int, ChoiceWriter] = {}
        """For the choices that have begun and have not ended."""
        self._unbegun = [request.params.n for request in requests]
        self._generated = 0
        self._envelope: Json = {
            "id": f"{id_prefix}-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": service.model.name,
            "system_fingerprint": service.fingerprint,
        }

    async def send(self, http: HttpRequest) -> Response:
        service = self._service
        generation = service.submit(self.requests, "openai", self._envelope["id"], self._options.stream)
        if self._options.stream:
            return EventStream(service, generation, self._stream(generation))
        await collect(http, generation)
        return await whole_response(service, generation, json_pieces(self.whole(generation)))

    def whole(self, generation: Generation) -> Json:
        """The reply to a collected generation. Its choices are a `LazyList`."""
        answers = generation.answers
        choices = (
            self._choice(generation, position, sample)
            for position, answer in enumerate(answers)
            for sample in answer.samples
        )
        generated = sum(sample.length for answer in answers for sample in answer.samples)
        envelope = self._envelope | self._take_heading(generation)
        return envelope | {"choices": LazyList(choices), "usage": _usage(generation, generated)}

    async def _stream(self, generation: Generation) -> AsyncGenerator[Pieces, None]:
        try:
            async for page in generation.pages():
                yield self._chunks(generation, page)
            if self._options.final_usage:
                yield sse(self._envelope | {"choices": [], "usage": _usage(generation, self._generated)})
        except ApiError as error:
            yield sse(error_json(error))
        yield iter([b"data: [DONE]\n\n"])

    def _chunks(self, generation: Generation, page: Arrived) -> Pieces:
        for position, event in page:
            chunk = self._envelope | self._take_heading(generation)
            chunk["choices"] = [self._choice(generation, position, as_part(event))]
            if event.token_id is not None:
                self._generated += 1
            if self._options.continuous_usage:
                chunk["usage"] = _usage(generation, self._generated)
            yield from sse(chunk)

    def _take_heading(self, generation: Generation) -> Json:
        heading, self._heading = self._heading, None
        return {} if heading is None else heading | self._about_prompt(generation.answers[0])

    def _choice(self, generation: Generation, position: int, part: Part) -> Json:
        answer = generation.answers[position]
        index = position * len(answer.samples) + part.index
        is_first = index not in self._writers
        if is_first:
            self._writers[index] = self._new_writer(position)
        choice = {"index": index} | self._writers[index].write(part, answer)
        choice.setdefault("finish_reason", part.finish_reason)
        choice |= {"stop_reason": part.stop_reason, "seed": part.seed}
        if self._options.token_ids:
            choice["token_ids"] = scalars(part.token_ids, len(part.token_ids))
        if is_first:
            choice |= self._about_prompt(answer)
            self._unbegun[position] -= 1
            if self._options.stream and not self._unbegun[position]:
                generation.forget_prompt_logprobs(position)
        if part.finish_reason:
            del self._writers[index]
        return choice

    def _about_prompt(self, answer: Answer) -> Json:
        fields: Json = {}
        if self._options.token_ids:
            fields["prompt_token_ids"] = scalars(answer.request.prompt, len(answer.request.prompt))
        if self._options.prompt_logprobs:
            tokenizer = self._service.model.tokenizer
            scores = map(partial(_by_id, tokenizer), answer.prompt_logprobs, answer.prompt_ranks)
            fields["prompt_logprobs"] = LazyList(chain([None], scores))
        return fields


def token_spelling(tokenizer: Tokenizer, options: ReplyOptions) -> Callable[[int], str]:
    """How a reply's log-probabilities name a token."""
    return "token_id:{}".format if options.tokens_as_ids else partial(token_text, tokenizer)


def token_text(tokenizer: Tokenizer, token: int) -> str:
    """A token's text. Part of a character is spelled in bytes, as OpenAI does, so no two look alike."""
    data = tokenizer.token_bytes(token)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def logprob_json(tokenizer: Tokenizer, spell: Callable[[int], str], score: Logprob) -> Json:
    """A token's log-probability and its alternatives, as Chat Completions and Responses write them."""

    def entry(token: int, logprob: float) -> Json:
        return {"token": spell(token), "logprob": logprob, "bytes": list(tokenizer.token_bytes(token))}

    top_logprobs = [entry(token, logprob) for token, logprob in score.top]
    return entry(score.token_id, score.logprob) | {"top_logprobs": top_logprobs}


def _by_id(tokenizer: Tokenizer, score: Logprob, rank: int) -> Json:
    """One position of `prompt_logprobs`, in vLLM's form."""
    ranks = {token: place for place, (token, _) in enumerate(score.top, 1)} | {score.token_id: rank}
    return {
        str(token): {
            "logprob": logprob,
            "rank": ranks[token],
            "decoded_token": token_text(tokenizer, token),
        }
        for token, logprob in ((score.token_id, score.logprob), *score.top)
    }


def _usage(generation: Generation, generated: int) -> Json:
    return {
        "prompt_tokens": generation.prompt_tokens,
        "completion_tokens": generated,
        "total_tokens": generation.prompt_tokens + generated,
        "prompt_tokens_details": {"cached_tokens": generation.cached_tokens},
    }
