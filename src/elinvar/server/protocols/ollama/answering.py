"""POST /api/chat and /api/generate"""

import time
import uuid
from array import array
from collections.abc import AsyncGenerator, Callable
from functools import partial
from itertools import chain
from typing import TypeAlias

from starlette.requests import Request
from starlette.responses import Response

from elinvar.frontend.answers import Part
from elinvar.frontend.subscription import Arrived
from elinvar.request.outputs import as_part
from elinvar.server.errors import ApiError
from elinvar.server.generation import Generation
from elinvar.server.http import collect, json_response, prepare, whole_response
from elinvar.server.preparation.preparer import Reader
from elinvar.server.protocols.ollama import reading
from elinvar.server.protocols.ollama.loading import Stopwatch, load_or_unload
from elinvar.server.protocols.ollama.replies import LineStream, error_json, json_line, nanoseconds, timestamp
from elinvar.server.protocols.ollama.whole_calls import Delta, DeltaBuilder
from elinvar.server.protocols.openai.replies import logprob_json, token_text
from elinvar.server.serializing import Json, Pieces, json_pieces, lazy, scalars
from elinvar.server.service import Service

_Wording: TypeAlias = Callable[[Delta], Json]
"""Gives the fields that differ between the two routes."""


async def chat(service: Service, http: Request) -> Response:
    return await _answer(service, http, reading.read_chat, _as_message)


async def generate(service: Service, http: Request) -> Response:
    return await _answer(service, http, reading.read_generate, _as_response)


def _as_message(delta: Delta) -> Json:
    message: Json = {"role": "assistant", "content": delta.text}
    if delta.thinking:
        message["thinking"] = delta.thinking
    if delta.calls:
        message["tool_calls"] = delta.calls
    return {"message": message}


def _as_response(delta: Delta) -> Json:
    return {"response": delta.text} | ({"thinking": delta.thinking} if delta.thinking else {})


def _envelope(name: str, wording: _Wording, delta: Delta) -> Json:
    return {"model": name, "created_at": timestamp(), **wording(delta), "done": False}


async def _answer(
    service: Service, http: Request, reader: Reader[[], reading.Prepared], wording: _Wording
) -> Response:
    stopwatch = Stopwatch()
    prepared = await prepare(service, http, reader)
    if isinstance(prepared, reading.Loading):
        ending = {"done": True, "done_reason": await load_or_unload(service, http, prepared)}
        return json_response(_envelope(prepared.name, wording, Delta()) | ending)
    await stopwatch.load(service, http)
    generation = service.submit([prepared.chat.request], "ollama", uuid.uuid4().hex, prepared.stream)
    writer = _Writer(service, generation, prepared, wording, stopwatch)
    if prepared.stream:
        return LineStream(service, generation, writer.stream(), keep_alive=writer.empty_line)
    await collect(http, generation)
    return await whole_response(service, generation, writer.whole())


class _Writer:
    """Writes one answer, as lines or as one object."""

    def __init__(
        self,
        service: Service,
        generation: Generation,
        prepared: reading.PreparedAnswer,
        wording: _Wording,
        stopwatch: Stopwatch,
    ) -> None:
        tokenizer = service.model.tokenizer
        self._generation = generation
        self._prepared = prepared
        self._stopwatch = stopwatch
        self._envelope = partial(_envelope, prepared.name, wording)
        self._score = partial(logprob_json, tokenizer, partial(token_text, tokenizer))
        self._builder = DeltaBuilder(prepared.chat)
        self._token_ids = array("i")

    def whole(self) -> Pieces:
        sample = self._generation.answers[0].samples[0]
        statistics = self._statistics()
        yield from json_pieces(self._with_logprobs(self._push(sample), sample) | self._ending() | statistics)

    async def stream(self) -> AsyncGenerator[Pieces, None]:
        try:
            async for page in self._generation.pages():
                yield self._lines(page)
        except ApiError as error:
            yield json_line(error_json(error))
        else:
            # Clients take the last line for its counts, and some do not look at its text.
            yield json_line(self._envelope(Delta()) | self._ending() | self._statistics())

    def empty_line(self) -> Pieces:
        """What fills a silence. Clients parse every line, so it cannot be a blank one."""
        return json_line(self._envelope(Delta()))

    def _lines(self, page: Arrived) -> Pieces:
        for _, event in page:
            part = as_part(event)
            if (delta := self._push(part)) or part.logprobs:
                yield from json_line(self._with_logprobs(delta, part))

    def _push(self, part: Part) -> Delta:
        if self._prepared.returns_context:
            self._token_ids.extend(part.token_ids)
        return self._builder.push(part)

    def _with_logprobs(self, delta: Delta, part: Part) -> Json:
        content = self._envelope(delta)
        if part.logprobs:
            content["logprobs"] = lazy(map(self._score, part.logprobs), len(part.logprobs))
        return content

    def _ending(self) -> Json:
        sample = self._generation.answers[0].samples[0]
        ending: Json = {"done": True, "done_reason": sample.finish_reason, "seed": sample.seed}
        if self._prepared.returns_context:
            prompt = self._prepared.chat.request.prompt
            ending["context"] = scalars(chain(prompt, self._token_ids), len(prompt) + len(self._token_ids))
        return ending

    def _statistics(self) -> Json:
        subscription = self._generation.subscription
        return {
            "prompt_eval_count": self._generation.prompt_tokens,
            "prompt_eval_duration": nanoseconds(subscription.first_event_at - subscription.submitted_at),
            "eval_count": self._generation.answers[0].samples[0].length,
            "eval_duration": nanoseconds(time.monotonic() - subscription.first_event_at),
            **self._stopwatch.durations(),
        }
