"""In the sandbox: turns TGI's bodies into what their routes need."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

from elinvar.errors import RequestError
from elinvar.request.request import Request
from elinvar.server.preparation.parsing import Data, parse
from elinvar.server.preparation.served_model import ServedModel
from elinvar.server.protocols.openai.bodies import ChatBody
from elinvar.server.protocols.tgi.bodies import GenerateBody
from elinvar.server.serializing import Json, LazyList
from elinvar.text.slices import Span

_SPANS_PER_PIECE = 1024


@dataclass(frozen=True, kw_only=True)
class Prepared:
    request: Request
    stream: bool
    characters: int
    prefix: str
    """What `generated_text` begins with."""
    is_sampled: bool
    details: bool
    max_new_tokens: int | None


@dataclass(frozen=True)
class RefusedStream:
    """TGI's streams answer 200, and carry even a refusal as an event."""

    error: RequestError
    characters: int


def read_generate(
    served: ServedModel, data: Data, stream: bool | None, full_text: bool
) -> Prepared | RefusedStream:
    """The body decides where `stream` is None, and may overrule `full_text`."""
    body = parse(served, GenerateBody, data)
    settings = body.settings
    if stream is None:
        stream = bool(body.stream)
    if settings.return_full_text is not None:
        full_text = settings.return_full_text
    try:
        request = body.to_request(served, stream)
    except RequestError as error:
        if stream:
            return RefusedStream(error, len(body.inputs))
        raise
    return Prepared(
        request=request,
        stream=stream,
        characters=len(body.inputs),
        prefix=body.inputs if full_text else "",
        is_sampled=settings.is_sampled,
        details=bool(settings.details or settings.decoder_input_details),
        max_new_tokens=settings.max_new_tokens,
    )


def tokenize(served: ServedModel, data: Data) -> bytearray:
    body = parse(served, GenerateBody, data)
    served.limits.check("max_prompt_chars", "inputs", len(body.inputs))
    spans = _described(body.inputs, served.tokenizer.encode_with_spans(body.inputs, add_special_tokens=True))
    if keep_last := body.settings.keep_last():
        spans = deque(spans, keep_last)
    return served.write_reply(LazyList(spans, _SPANS_PER_PIECE))


def chat_tokenize(served: ServedModel, data: Data) -> bytearray:
    body = parse(served, ChatBody, data)
    chat = body.to_chat(served, body.messages)
    rendered = served.input_processor.chat_text(chat)
    served.limits.check("max_prompt_chars", "inputs", len(rendered.text))
    spans = served.input_processor.control_tokens(chat).spans(rendered, add_special_tokens=False)
    described = LazyList(_described(rendered.text, spans), _SPANS_PER_PIECE)
    return served.write_reply({"tokenize_response": described, "templated_text": rendered.text})


def _described(text: str, spans: Iterable[Span]) -> Iterable[Json]:
    return (
        {"id": token, "text": text[start:stop], "start": start, "stop": stop} for token, start, stop in spans
    )
