"""vLLM's POST /score and /v1/score: a reranker's scores, or the cosines of an embedder's vectors."""

import time
from dataclasses import dataclass
from typing import Any

from elinvar.errors import RequestError
from elinvar.frontend.fields import renamed_fields
from elinvar.frontend.pooling.options import EmbedOptions
from elinvar.frontend.pooling.pairs import check_pairing
from elinvar.frontend.pooling.results import Floats, cosines
from elinvar.server.preparation.parsing import Data
from elinvar.server.preparation.served_model import ServedModel
from elinvar.server.protocols.pooling.bodies import FIELD_NAMES, PairBody, read_body
from elinvar.server.protocols.pooling.prepared import Prepared
from elinvar.server.serializing import Json, scalars


class ScoreBody(PairBody):
    queries: Any = None
    text_1: Any = None
    data_1: Any = None
    documents: Any = None
    items: Any = None
    text_2: Any = None
    data_2: Any = None

    def texts(self, *names: str) -> tuple[str, list[Any]]:
        """The one of these fields that is given, and its texts."""
        given = [name for name in names if getattr(self, name) is not None]
        if not given:
            raise RequestError(names[0], f"is required, or else {' or '.join(names[1:])}")
        name, *others = given
        if others:
            raise RequestError(name, f"cannot be combined with {others[0]}")
        value = getattr(self, name)
        texts = value if isinstance(value, list) else [value]
        if not all(isinstance(text, str) for text in texts):
            raise RequestError(name, "must be a string or a list of strings")
        return name, texts


@dataclass(frozen=True)
class PreparedScores(Prepared):
    PROTOCOL = "vllm"

    queries: int | None = None
    """With an embedder: how many of the first rows are the queries' vectors."""

    def reply(self, model: ServedModel, rows: Floats, reply_id: str) -> Json:
        scores = rows[:, 0] if self.queries is None else cosines(rows[: self.queries], rows[self.queries :])
        data = (
            {"index": index, "object": "score", "score": float(each)} for index, each in enumerate(scores)
        )
        created = int(time.time())
        return self.envelope(model, reply_id) | {"created": created, "data": scalars(data, len(scores))}


def read_score(served: ServedModel, data: Data) -> PreparedScores:
    body = read_body(served, ScoreBody, data)
    query_field, queries = body.texts("queries", "text_1", "data_1")
    document_field, documents = body.texts("documents", "items", "text_2", "data_2")
    processor = served.input_processor
    with renamed_fields(FIELD_NAMES | {"query": query_field, "documents": document_field}):
        if served.info.task != "embed":
            return PreparedScores(processor.pairs(queries, documents, body.pair_options(served, None)))
        for name in FIELD_NAMES.values():
            if getattr(body, name):
                raise RequestError(name, "needs a reranker; with an embedder, use truncate_prompt_tokens")
        options = EmbedOptions(**body.text_settings(served))
        batch = processor.embeddings(queries, options, query_field)
        batch.extend(processor.embeddings(documents, options, document_field))
        check_pairing(len(queries), len(documents))
    return PreparedScores(batch, len(queries))
