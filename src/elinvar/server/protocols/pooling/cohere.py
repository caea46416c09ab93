"""Cohere's and Jina's POST /v1/rerank and /rerank, and Cohere's /v2/rerank. One reply serves both."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from elinvar.errors import RequestError
from elinvar.frontend.fields import renamed_fields
from elinvar.frontend.pooling.results import Floats
from elinvar.server.preparation.bodies import Harmless
from elinvar.server.preparation.parsing import Data
from elinvar.server.preparation.served_model import ServedModel
from elinvar.server.protocols.pooling.bodies import FIELD_NAMES, PairBody, checked_top_n, read_body
from elinvar.server.protocols.pooling.prepared import Documents, Prepared, ranked
from elinvar.server.serializing import Json

_V2_TOKENS_PER_DOC = 4096


class RerankBody(PairBody):
    UNSUPPORTED: ClassVar[Harmless] = PairBody.UNSUPPORTED | {
        "max_doc_length": (),
        "overlap_tokens": (0,),
        "relevant_spans": (),
        "return_embeddings": (False,),
        "top_k": (),
    }

    query: str
    documents: list[Any]
    top_n: int | None = None
    return_documents: bool | None = None
    rank_fields: list[str] | None = None
    max_chunks_per_doc: Literal[1] | None = None
    """A document is never split, so its one chunk is its start."""

    def text_of(self, index: int) -> Any:
        """An object's text is that of its `rank_fields`, a line each."""
        document = self.documents[index]
        if not isinstance(document, dict):
            return document
        keys = self.rank_fields or ["text"]
        for key in keys:
            if not isinstance(document.get(key), str):
                raise RequestError(f"documents[{index}].{key[:40]}", "is required, and must be a string")
        if "image" in document:
            raise RequestError(f"documents[{index}].image", "is not supported")
        return "\n".join(document[key] for key in keys)


@dataclass(frozen=True)
class PreparedRerank(Prepared):
    PROTOCOL = "cohere"

    version: int
    top_n: int | None
    documents: Documents | None

    def reply(self, model: ServedModel, rows: Floats, reply_id: str) -> Json:
        meta = {"api_version": {"version": str(self.version)}, "tokens": {"input_tokens": self.batch.tokens}}
        results = ranked(rows, self.top_n, "relevance_score", self.documents, "document")
        return self.envelope(model, reply_id) | {"meta": meta, "results": results}


def read_rerank(served: ServedModel, data: Data, version: Literal[1, 2] = 1) -> PreparedRerank:
    """Version 1 returns the documents by default, as Jina does, which does no harm to Cohere's clients."""
    body = read_body(served, RerankBody, data)
    top_n = checked_top_n(body.top_n)
    if version == 2 and body.max_tokens_per_doc is None:
        body.max_tokens_per_doc = _V2_TOKENS_PER_DOC
    truncates = version == 2 or bool(body.max_tokens_per_doc or body.max_chunks_per_doc)
    options = body.pair_options(served, sigmoid=True, truncates_by_default=truncates)
    texts = map(body.text_of, range(len(body.documents)))
    with renamed_fields(FIELD_NAMES):
        batch = served.input_processor.pairs(body.query, texts, options)
    returns_documents = version == 1 if body.return_documents is None else body.return_documents
    documents = None
    if returns_documents:
        objects = (each if isinstance(each, dict) else {"text": each} for each in body.documents)
        documents = Documents(served, objects)
    return PreparedRerank(batch, version, top_n, documents)
