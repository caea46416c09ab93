"""The routes of Hugging Face's Text Embeddings Inference: /embed, /rerank, /tokenize and /info."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from elinvar.errors import RequestError
from elinvar.frontend.fields import renamed_fields
from elinvar.frontend.pooling.options import EmbedOptions, PairOptions
from elinvar.frontend.pooling.results import Floats
from elinvar.server.errors import ApiError
from elinvar.server.preparation.bodies import Harmless, ModelBody
from elinvar.server.preparation.parsing import Data
from elinvar.server.preparation.served_model import ServedModel
from elinvar.server.protocols.pooling.bodies import TextSettings, checked_top_n, read_body
from elinvar.server.protocols.pooling.prepared import Documents, Prepared, ranked
from elinvar.server.serializing import Json, LazyList
from elinvar.text.frames import Side
from elinvar.version import VERSION

_ERROR_TYPES = {429: "Overloaded", 500: "Backend", 503: "Unhealthy"}
_TOKENS_PER_PIECE = 1024


class _TeiBody(ModelBody):
    UNSUPPORTED: ClassVar[Harmless] = {
        "instruction": (),
        "parameters": ({},),
        "prompt": (),
        "truncate_prompt_tokens": (),
        "truncation_side": (),
    }

    prompt_name: str | None = None
    truncate: bool | None = None
    """By default true, as in TEI."""
    truncation_direction: Literal["left", "Left", "right", "Right"] | None = None

    def text_settings(self) -> TextSettings:
        side: Side = "left" if self.truncation_direction in ("left", "Left") else "right"
        return TextSettings(
            prompt=None,
            prompt_name=self.prompt_name,
            truncate=None if self.truncate is False else side,
            max_tokens=None,
            truncation_hint="set truncate to true to keep its start",
        )


class EmbedBody(_TeiBody):
    inputs: Any
    normalize: bool | None = None
    """By default true, whatever the model's files say."""
    dimensions: int | None = None


class RerankBody(_TeiBody):
    UNSUPPORTED: ClassVar[Harmless] = _TeiBody.UNSUPPORTED | {"max_tokens_per_doc": (), "top_k": ()}

    query: str
    texts: list[str]
    raw_scores: bool | None = None
    return_text: bool | None = None
    top_n: int | None = None
    """TEI lacks it, but some of its clients send it."""


class TokenizeBody(ModelBody):
    UNSUPPORTED: ClassVar[Harmless] = {"prompt_name": ()}

    inputs: Any
    add_special_tokens: bool | None = None


@dataclass(frozen=True)
class PreparedVectors(Prepared):
    PROTOCOL = "tei"

    def reply(self, model: ServedModel, rows: Floats, reply_id: str) -> LazyList:
        return LazyList(row.tolist() for row in rows)


@dataclass(frozen=True)
class PreparedRanks(Prepared):
    PROTOCOL = "tei"

    top_n: int | None
    texts: Documents | None

    def reply(self, model: ServedModel, rows: Floats, reply_id: str) -> LazyList:
        return ranked(rows, self.top_n, "score", self.texts, "text")


def read_embed(served: ServedModel, data: Data) -> PreparedVectors:
    body = read_body(served, EmbedBody, data)
    options = EmbedOptions(
        **body.text_settings(), dimensions=body.dimensions, normalize=body.normalize is not False
    )
    return PreparedVectors(served.input_processor.embeddings(body.inputs, options, "inputs"))


def read_rerank(served: ServedModel, data: Data) -> PreparedRanks:
    body = read_body(served, RerankBody, data)
    top_n = checked_top_n(body.top_n)
    options = PairOptions(**body.text_settings(), sigmoid=not body.raw_scores)
    with renamed_fields({"documents": "texts"}):
        batch = served.input_processor.pairs(body.query, body.texts, options)
    return PreparedRanks(batch, top_n, Documents(served, body.texts) if body.return_text else None)


def tokenize(served: ServedModel, data: Data) -> bytearray:
    body = read_body(served, TokenizeBody, data)
    texts = body.inputs if isinstance(body.inputs, list) else [body.inputs]
    if not texts or not all(isinstance(text, str) for text in texts):
        raise RequestError("inputs", "must be a string or a list of at least one string")
    served.limits.check("max_texts", "inputs", len(texts))
    served.limits.check("max_prompt_chars", "inputs", max(map(len, texts)))
    tokens = (_tokens(served, text, body.add_special_tokens is not False) for text in texts)
    return served.write_reply(LazyList(LazyList(each, _TOKENS_PER_PIECE) for each in tokens))


def _tokens(served: ServedModel, text: str, add_special_tokens: bool) -> Iterator[Json]:
    tokenizer = served.tokenizer
    for token, start, stop in tokenizer.encode_with_spans(text, add_special_tokens):
        if start == stop and token in tokenizer.special_ids:
            yield {"id": token, "text": tokenizer.piece(token), "special": True, "start": None, "stop": None}
        else:
            yield {"id": token, "text": text[start:stop], "special": False, "start": start, "stop": stop}


def info(model: ServedModel, max_batch_tokens: int) -> Json:
    labels = {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
    return {
        "model_id": model.name,
        "served_model_name": model.name,
        "model_sha": model.info.fingerprint,
        "model_dtype": "float32",
        "model_type": {"embedding": {}} if model.info.task == "embed" else {"reranker": labels},
        "max_concurrent_requests": model.capacity,
        "max_input_length": model.max_input_tokens,
        "max_batch_tokens": max_batch_tokens,
        "max_batch_requests": None,
        "max_client_batch_size": model.limits.max_texts,
        "auto_truncate": True,
        "tokenization_workers": 1,
        "version": VERSION,
        "sha": None,
        "docker_label": None,
    }


def error_json(error: ApiError) -> Json:
    return {"error": error.message, "error_type": _ERROR_TYPES.get(error.status, "Validation")}
