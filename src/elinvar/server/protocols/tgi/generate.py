"""Generation, streamed and whole."""

import asyncio
import statistics
import time
import uuid
from collections.abc import AsyncGenerator

from starlette.requests import Request
from starlette.responses import Response

from elinvar.errors import ElinvarError
from elinvar.frontend.subscription import Subscription
from elinvar.request.events import Logprob
from elinvar.request.outputs import CompletionOutput, RequestOutput
from elinvar.server.errors import ApiError, as_api_error, raise_if_failed
from elinvar.server.http import STREAM_HEADERS, EventStream, Json, collect, json_response, sse
from elinvar.server.protocols.tgi.bodies import GenerateBody
from elinvar.server.refusals import record_refusal
from elinvar.server.service import Service
from elinvar.text.detokenizer import Detokenizer

# By our status: TGI's status, its error type, and the start of its message.
_ERRORS = {
    400: (422, "validation", "Input validation error: "),
    401: (401, "unauthorized", ""),
    403: (403, "forbidden", ""),
    413: (413, "validation", ""),
    429: (429, "overloaded", "Model is overloaded: "),
    500: (424, "generation", "Request failed during generation: "),
    503: (503, "healthcheck", ""),
}


def render_error(error: ApiError) -> Response:
    return json_response(*_describe(error))


def _describe(error: ApiError) -> tuple[Json, int]:
    status, kind, prefix = _ERRORS.get(error.status, (500, "incomplete_generation", ""))
    return {"error": prefix + error.message, "error_type": kind}, status


async def generate(
    service: Service, http: Request, body: GenerateBody, full_text: bool, as_list: bool
) -> Response:
    started = time.monotonic()
    subscription = await _submit(service, body, streamed=False)
    (output,) = await collect(http, subscription)
    writer = _Writer(service, body, output, full_text)
    # Sorting is stable, so of equally likely samples the first wins.
    best, *others = sorted(output.outputs, key=lambda sample: -_mean_logprob(sample))
    reply: Json = {"generated_text": writer.text(best)}
    if body.settings.details or body.settings.decoder_input_details:
        reply["details"] = writer.details(best)
        if others:
            losers = [{"generated_text": writer.text(sample)} | writer.details(sample) for sample in others]
            reply["details"]["best_of_sequences"] = losers

    now = time.monotonic()
    generated = len(best.token_ids)
    seconds = {
        "total-time": now - started,
        "validation-time": subscription.submitted_at - started,
        "queue-time": subscription.first_event_at - subscription.submitted_at,
        "inference-time": now - subscription.first_event_at,
        "time-per-token": (now - subscription.first_event_at) / generated,
    }
    headers = _headers(body) | {f"x-{name}": str(int(1000 * value)) for name, value in seconds.items()}
    headers["x-compute-time"] = f"{now - started:.3f}"
    headers |= {"x-prompt-tokens": str(len(output.prompt_token_ids)), "x-generated-tokens": str(generated)}
    return json_response([reply] if as_list else reply, headers=headers)


async def generate_stream(service: Service, body: GenerateBody, full_text: bool) -> Response:
    try:
        subscription = await _submit(service, body, streamed=True)
    except (ElinvarError, ApiError) as error:
        # TGI's streams answer 200, and carry even a refusal as an event.
        refusal = as_api_error(error)
        record_refusal(service, refusal)
        return Response(
            sse(_describe(refusal)[0]),
            headers=STREAM_HEADERS | _headers(body),
            media_type="text/event-stream",
        )
    writer = _Writer(service, body, subscription.outputs[0], full_text)
    return EventStream(service, subscription, _events(subscription, writer), _headers(body))


async def _submit(service: Service, body: GenerateBody, streamed: bool) -> Subscription:
    request = await asyncio.to_thread(body.to_request, service, streamed)
    return service.submit([request], "tgi", uuid.uuid4().hex, streamed)


def _mean_logprob(sample: CompletionOutput) -> float:
    return statistics.fmean(score.logprob for score in sample.logprobs or ())


def _headers(body: GenerateBody) -> dict[str, str]:
    return {"x-compute-type": "cpu", "x-compute-characters": str(len(body.inputs))}


async def _events(subscription: Subscription, writer: "_Writer") -> AsyncGenerator[bytes, None]:
    (output,) = subscription.outputs
    count = 0
    try:
        async for arrived in subscription:
            for _, event in arrived:
                raise_if_failed(event)
                assert event.logprob
                count += 1
                chunk = {
                    "index": count,
                    "token": writer.token(event.logprob, event.text),
                    "generated_text": None,
                    "details": None,
                }
                if event.logprob.top:
                    chunk["top_tokens"] = writer.top_tokens(event.logprob)
                if event.finish_reason:
                    chunk["generated_text"] = writer.text(output.outputs[0])
                    if writer.settings.details:
                        chunk["details"] = writer.summary(output.outputs[0]) | {
                            "input_length": len(output.prompt_token_ids)
                        }
                yield sse(chunk)
    except ApiError as error:
        yield sse(_describe(error)[0])


class _Writer:
    """Writes a request's samples and tokens as TGI does. `full_text` is the route's default."""

    def __init__(self, service: Service, body: GenerateBody, output: RequestOutput, full_text: bool) -> None:
        self.settings = body.settings
        self._tokenizer = service.tokenizer
        self._output = output
        if self.settings.return_full_text is not None:
            full_text = self.settings.return_full_text
        self._prefix = body.inputs if full_text else ""

    def text(self, sample: CompletionOutput) -> str:
        return self._prefix + sample.text

    def summary(self, sample: CompletionOutput) -> Json:
        generated = len(sample.token_ids)
        if sample.finish_reason == "length" or generated == self.settings.max_new_tokens:
            reason = "length"
        else:
            reason = "stop_sequence" if isinstance(sample.stop_reason, str) else "eos_token"
        return {
            "finish_reason": reason,
            "generated_tokens": generated,
            "seed": sample.seed % 2**64 if self.settings.is_sampled else None,
        }

    def details(self, sample: CompletionOutput) -> Json:
        scores = sample.logprobs or []
        details = self.summary(sample) | {
            "prefill": self._prefill(),
            "tokens": [*map(self.token, scores, self._pieces(sample))],
        }
        if self.settings.top_n_tokens:
            details["top_tokens"] = [self.top_tokens(score) for score in scores]
        return details

    def token(self, score: Logprob, text: str) -> Json:
        special = score.token_id in self._tokenizer.special_ids
        return {
            "id": score.token_id,
            "text": self._token_text(score.token_id) if special else text,
            "logprob": score.logprob,
            "special": special,
        }

    def top_tokens(self, score: Logprob) -> list[Json]:
        return [
            self.token(Logprob(token, logprob, []), self._token_text(token)) for token, logprob in score.top
        ]

    def _prefill(self) -> list[Json]:
        if self._output.prompt_logprobs is None:
            return []
        logprobs = [None, *(score.logprob for score in self._output.prompt_logprobs)]
        pairs = zip(self._output.prompt_token_ids, logprobs, strict=True)
        return [
            {"id": token, "text": self._token_text(token), "logprob": logprob} for token, logprob in pairs
        ]

    def _pieces(self, sample: CompletionOutput) -> list[str]:
        """Each token's text, as a stream has it. The last may be cut short by a stop string."""
        detokenizer = Detokenizer(self._tokenizer, True, self._output.prompt_token_ids)
        pieces = [detokenizer.push(token) for token in sample.token_ids[:-1]]
        return [*pieces, sample.text[sum(map(len, pieces)) :]]

    def _token_text(self, token: int) -> str:
        return self._tokenizer.token_bytes(token).decode(errors="replace")
