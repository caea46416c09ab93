"""Answers a row with an embedder or a reranker, as the route that it names or implies would."""

from functools import partial

from elinvar.errors import ContextLengthError, RequestError
from elinvar.frontend.pooling.results import PoolingFailedError, gather
from elinvar.request.pooling import Task
from elinvar.server.errors import ApiError
from elinvar.server.preparation.preparer import Reader
from elinvar.server.protocols.openai.bodies import as_integer
from elinvar.server.protocols.pooling.prepared import Prepared
from elinvar.server.protocols.pooling.reading import read_embeddings, read_rerank, read_score
from elinvar.server.serializing import Json
from elinvar.server.service import Service
from elinvar.tools.batch.bodies import encoded_body, given_fields

_SCORES = dict.fromkeys(["/v1/score", "/score"], read_score)
_READERS: dict[Task, dict[str, Reader[[], Prepared]]] = {
    "embed": {"/v1/embeddings": read_embeddings, **_SCORES},
    "rerank": {
        **dict.fromkeys(["/v1/rerank", "/rerank"], read_rerank),
        "/v2/rerank": partial(read_rerank, version=2),
        **_SCORES,
    },
}
"""By task and URL. The first is for rows that name none."""


async def pooled_reply(service: Service, fields: Json, settings: Json) -> Json:
    """`settings` are the flags', for the rows that lack them."""
    readers = _READERS[service.task]
    url = fields.get("url", next(iter(readers)))
    if not isinstance(url, str) or url not in readers:
        raise RequestError("url", f"must be one of {', '.join(readers)} for this model")
    given = given_fields(fields) if "body" in fields else _plain_body(given_fields(fields), service.task)
    if given.keys() & {"prompt", "instruction"}:
        settings = settings | {"prompt_name": None}
    try:
        prepared = await service.read(readers[url], encoded_body(settings | given))
        rows = await gather(prepared.batch, partial(service.engine.submit, streamed=False))
    except ContextLengthError as error:
        raise RequestError(error.field, f"{error.problem}, or give --truncate") from None
    except PoolingFailedError as error:
        raise ApiError(500, str(error)) from None
    reply = prepared.reply(service.model, rows, reply_id="")
    assert isinstance(reply, dict)
    return reply


def _plain_body(given: Json, task: Task) -> Json:
    """A row of texts and settings, as the body of its task's first route."""
    # pandas writes a column of counts that has gaps as floats.
    given = {name: as_integer(value) for name, value in given.items()}
    text = given.pop("prompt", None)
    if task == "embed":
        return given | {"input": text}
    document = given.pop("document", [])
    documents = document if isinstance(document, list) else [document]
    return {"return_documents": False} | given | {"query": text, "documents": documents}
