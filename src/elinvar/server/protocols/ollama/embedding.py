"""POST /api/embed, and the older /api/embeddings for one text."""

import uuid

from starlette.requests import Request
from starlette.responses import Response

from elinvar.frontend.pooling.batch import PoolingBatch
from elinvar.frontend.pooling.results import Floats
from elinvar.server.http import json_response, paced_response, prepare, while_connected
from elinvar.server.pooling import pool
from elinvar.server.protocols.ollama import reading
from elinvar.server.protocols.ollama.loading import Stopwatch, load_or_unload
from elinvar.server.serializing import LazyList, json_pieces
from elinvar.server.service import Service


async def embed(service: Service, http: Request) -> Response:
    stopwatch = Stopwatch()
    prepared = await prepare(service, http, reading.read_embed)
    if isinstance(prepared, reading.Loading):
        await load_or_unload(service, http, prepared)
        return json_response({"model": prepared.name, "embeddings": []})
    await stopwatch.load(service, http)
    vectors = await _vectors(service, http, prepared.batch)
    reply = {
        "model": prepared.name,
        "embeddings": LazyList(vector.tolist() for vector in vectors),
        "prompt_eval_count": prepared.batch.tokens,
        **stopwatch.durations(),
    }
    return await paced_response(service, json_pieces(reply))


async def embed_one(service: Service, http: Request) -> Response:
    prepared = await prepare(service, http, reading.read_embeddings)
    if isinstance(prepared, reading.Loading):
        await load_or_unload(service, http, prepared)
        return json_response({"embedding": []})
    (vector,) = await _vectors(service, http, prepared.batch)
    return json_response({"embedding": vector.tolist()})


async def _vectors(service: Service, http: Request, batch: PoolingBatch) -> Floats:
    return await while_connected(http.receive, pool(service, batch, "ollama", uuid.uuid4().hex))
