"""Generation, streamed and whole."""

import io
import statistics
import time
import uuid
from collections.abc import AsyncGenerator, Iterator
from itertools import chain

from starlette.requests import Request
from starlette.responses import Response

from elinvar.errors import ElinvarError
from elinvar.frontend.answers import Answer, Sample
from elinvar.frontend.subscription import Arrived
from elinvar.request.events import Logprob
from elinvar.server.errors import ApiError, as_api_error
from elinvar.server.generation import Generation
from elinvar.server.http import STREAM_HEADERS, EventStream, collect, json_response, prepare, whole_response
from elinvar.server.protocols.tgi.reading import Prepared, RefusedStream, read_generate
from elinvar.server.refusals import record_refusal
from elinvar.server.serializing import Json, LazyList, Pieces, json_pieces, sse
from elinvar.server.service import Service
from elinvar.text.detokenizer import Detokenizer
from elinvar.text.tokenizer import Tokenizer

# By our status: TGI's status, its error type, and the start of its message.
_ERRORS = {
    400: (422, "validation", "Input validation error: "),
    401: (401, "unauthorized", ""),
    403: (403, "forbidden", ""),
    404: (404, "not_found", ""),
    413: (413, "validation", ""),
    415: (415, "validation", ""),
    429: (429, "overloaded", "Model is overloaded: "),
    500: (424, "generation", "Request failed during generation: "),
    503: (503, "healthcheck", ""),
}


def render_error(error: ApiError) -> Response:
    return json_response(*_describe(error))


def _describe(error: ApiError) -> tuple[Json, int]:
    status, kind, prefix = _ERRORS.get(error.status, (500, "incomplete_generation", ""))
    return {"error": prefix + error.message, "error_type": kind}, status


async def generate(service: Service, http: Request, stream: bool | None) -> Response:
    """`stream` is None on the root route, which leaves it to the body, and has other defaults."""
    started = time.monotonic()
    is_root = stream is None
    prepared = await prepare(service, http, read_generate, stream, full_text=is_root)
    if isinstance(prepared, RefusedStream):
        return _refused_stream(service, prepared.error, prepared.characters)
    try:
        generation = service.submit([prepared.request], "tgi", uuid.uuid4().hex, prepared.stream)
    except ElinvarError as error:
        if prepared.stream:
            return _refused_stream(service, error, prepared.characters)
        raise
    writer = _Writer(service.model.tokenizer, prepared, generation.answers[0])
    if prepared.stream:
        return EventStream(service, generation, writer.stream(generation), _headers(prepared.characters))

    (answer,) = await collect(http, generation)
    best, *others = await generation.aside(_ranked, answer)
    reply = await generation.aside(writer.whole, best, others)
    headers = _headers(prepared.characters) | _timing_headers(generation, started, best.length)
    return await whole_response(service, generation, json_pieces([reply] if is_root else reply), headers)


def _refused_stream(service: Service, error: ElinvarError, characters: int) -> Response:
    refusal = as_api_error(error)
    record_refusal(service.metrics, refusal)
    return Response(
        b"".join(sse(_describe(refusal)[0])),
        headers=STREAM_HEADERS | _headers(characters),
        media_type="text/event-stream",
    )


def _ranked(answer: Answer) -> list[Sample]:
    """The samples by their mean log-probability. Of equally likely ones the first wins."""
    if len(answer.samples) == 1:
        return answer.samples
    return sorted(
        answer.samples, key=lambda sample: -statistics.fmean(score.logprob for score in sample.logprobs or ())
    )


def _headers(characters: int) -> dict[str, str]:
    return {"x-compute-type": "cpu", "x-compute-characters": str(characters)}


def _timing_headers(generation: Generation, started: float, generated: int) -> dict[str, str]:
    now = time.monotonic()
    subscription = generation.subscription
    seconds = {
        "total-time": now - started,
        "validation-time": subscription.submitted_at - started,
        "queue-time": subscription.first_event_at - subscription.submitted_at,
        "inference-time": now - subscription.first_event_at,
        "time-per-token": (now - subscription.first_event_at) / generated,
    }
    return {
        **{f"x-{name}": str(int(1000 * value)) for name, value in seconds.items()},
        "x-compute-time": f"{now - started:.3f}",
        "x-prompt-tokens": str(generation.prompt_tokens),
        "x-generated-tokens": str(generated),
    }


class _Writer:
    """Writes a request's samples and tokens as TGI does."""

    def __init__(self, tokenizer: Tokenizer, prepared: Prepared, answer: Answer) -> None:
        self._tokenizer = tokenizer
        self._prepared = prepared
        self._answer = answer
        self._streamed_tokens = 0
        self._streamed_text = io.StringIO(newline="")
        """The last event repeats it."""

    def whole(self, best: Sample, others: list[Sample]) -> Json:
        reply: Json = {"generated_text": self._prepared.prefix + best.text}
        if self._prepared.details:
            reply["details"] = self._details(best)
            if others:
                reply["details"]["best_of_sequences"] = LazyList(
                    {"generated_text": self._prepared.prefix + sample.text} | self._details(sample)
                    for sample in others
                )
        return reply

    async def stream(self, generation: Generation) -> AsyncGenerator[Pieces, None]:
        try:
            async for page in generation.pages():
                yield self._events(page)
        except ApiError as error:
            yield sse(_describe(error)[0])

    def _events(self, page: Arrived) -> Pieces:
        for _, event in page:
            assert event.logprob
            self._streamed_tokens += 1
            self._streamed_text.write(event.text)
            chunk: Json = {
                "index": self._streamed_tokens,
                "token": self._token(event.logprob, event.text),
                "generated_text": None,
                "details": None,
            }
            if event.logprob.top:
                chunk["top_tokens"] = self._top_tokens(event.logprob)
            if event.finish_reason:
                chunk["generated_text"] = self._prepared.prefix + self._streamed_text.getvalue()
                if self._prepared.details:
                    input_length = len(self._prepared.request.prompt)
                    chunk["details"] = self._summary(self._answer.samples[0]) | {"input_length": input_length}
            yield from sse(chunk)

    def _summary(self, sample: Sample) -> Json:
        if sample.finish_reason == "length" or sample.length == self._prepared.max_new_tokens:
            reason = "length"
        else:
            reason = "stop_sequence" if isinstance(sample.stop_reason, str) else "eos_token"
        return {
            "finish_reason": reason,
            "generated_tokens": sample.length,
            "seed": sample.seed % 2**64 if self._prepared.is_sampled else None,
        }

    def _details(self, sample: Sample) -> Json:
        scores = sample.logprobs or ()
        details = self._summary(sample) | {
            "prefill": LazyList(self._prefill()),
            "tokens": LazyList(map(self._token, scores, self._pieces(sample))),
        }
        if self._prepared.request.params.logprobs:
            details["top_tokens"] = LazyList(map(self._top_tokens, scores))
        return details

    def _token(self, score: Logprob, text: str) -> Json:
        special = score.token_id in self._tokenizer.special_ids
        return {
            "id": score.token_id,
            "text": self._token_text(score.token_id) if special else text,
            "logprob": score.logprob,
            "special": special,
        }

    def _top_tokens(self, score: Logprob) -> list[Json]:
        return [
            self._token(Logprob(token, logprob, []), self._token_text(token)) for token, logprob in score.top
        ]

    def _prefill(self) -> Iterator[Json]:
        request = self._prepared.request
        if request.params.prompt_logprobs is None:
            return
        logprobs = chain([None], (score.logprob for score in self._answer.prompt_logprobs))
        for token, logprob in zip(request.prompt, logprobs, strict=True):
            yield {"id": token, "text": self._token_text(token), "logprob": logprob}

    def _pieces(self, sample: Sample) -> Iterator[str]:
        """Each token's text, as a stream has it. The last may be cut short by a stop string."""
        detokenizer = Detokenizer(self._tokenizer, True, self._prepared.request.prompt)
        length = 0
        for token in sample.token_ids[:-1]:
            piece = detokenizer.push(token)
            length += len(piece)
            yield piece
        yield sample.text[length:]

    def _token_text(self, token: int) -> str:
        return self._tokenizer.token_bytes(token).decode(errors="replace")
