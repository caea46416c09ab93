"""The table of routes. Each runs what its reader has prepared, and writes the reply."""

import asyncio
import uuid
from functools import partial

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from elinvar.server.errors import ApiError
from elinvar.server.http import encoded_response, json_response, paced_response, prepare, while_connected
from elinvar.server.pooling import pool
from elinvar.server.preparation.preparer import Reader
from elinvar.server.protocols.openai.replies import error_json, render_error
from elinvar.server.protocols.pooling import reading, tei
from elinvar.server.protocols.pooling.prepared import Prepared
from elinvar.server.routing import routes
from elinvar.server.serializing import json_pieces
from elinvar.server.server import Server
from elinvar.server.service import Service

# Sorting more results, or taking their cosines, is left to a thread.
_FEW_RESULTS = 128


def pooling_routes(server: Server) -> list[Route]:
    cohere = [
        ("POST", "/v1/rerank", partial(_answer, partial(reading.read_rerank, version=1))),
        ("POST", "/v2/rerank", partial(_answer, partial(reading.read_rerank, version=2))),
    ]
    scores = [("POST", path, partial(_answer, reading.read_score)) for path in ("/score", "/v1/score")]
    return [
        *routes(server, [("POST", "/v1/embeddings", embeddings)], render_error, task="embed"),
        *routes(server, [("POST", "/embed", _embed)], render_tei_error, task="embed"),
        *routes(server, cohere, _render_cohere_error, task="rerank"),
        *routes(server, [("POST", "/rerank", rerank)], render_tei_error, task="rerank"),
        *routes(server, scores, render_error, task=("rerank", "embed")),
    ]


async def embeddings(service: Service, http: Request) -> Response:
    return await _answer(reading.read_embeddings, service, http)


async def rerank(service: Service, http: Request) -> Response:
    """TEI's route or Cohere's, by the body."""
    return await _answer(reading.read_any_rerank, service, http)


async def tei_root(service: Service, http: Request) -> Response:
    return await (_embed if service.task == "embed" else rerank)(service, http)


async def tei_tokenize(service: Service, http: Request) -> Response:
    return await encoded_response(service, await prepare(service, http, tei.tokenize))


async def tei_info(service: Service, http: Request) -> Response:
    return json_response(tei.info(service.model, service.engine.options.max_num_batched_tokens))


def render_tei_error(error: ApiError) -> Response:
    """It has Cohere's `message` too, since their clients share /rerank."""
    return json_response(tei.error_json(error) | {"message": error.message}, error.status)


def _render_cohere_error(error: ApiError) -> Response:
    """Cohere's clients read `message`, and vLLM's `error`."""
    return json_response(error_json(error) | {"message": error.message}, error.status)


async def _embed(service: Service, http: Request) -> Response:
    return await _answer(tei.read_embed, service, http)


async def _answer(reader: Reader[[], Prepared], service: Service, http: Request) -> Response:
    prepared = await prepare(service, http, reader)
    reply_id = uuid.uuid4().hex
    with service.admission.answering():
        rows = await while_connected(http.receive, pool(service, prepared.batch, prepared.PROTOCOL, reply_id))
        write = partial(prepared.reply, service.model, rows, reply_id)
        reply = write() if len(rows) <= _FEW_RESULTS else await asyncio.to_thread(write)
    headers = {"X-System-Fingerprint": service.model.info.fingerprint}
    return await paced_response(service, json_pieces(reply), headers)
