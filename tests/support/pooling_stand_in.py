"""A server with a toy embedder or reranker, and faults to order."""

import asyncio
import zlib

import numpy as np
from aiohttp import web

from tests.support.stand_in import listening


class PoolingStandIn:
    def __init__(self, faults):
        self.faults = faults
        self.requests = 0
        self._active = 0

    async def models(self, http):
        return web.json_response({"data": [{"id": "toy"}]})

    async def embed(self, http):
        vectors = await self._compute((await http.json())["input"])
        return web.json_response({"data": [{"index": at, "embedding": each} for at, each in vectors]})

    async def rerank(self, http):
        vectors = await self._compute((await http.json())["documents"])
        results = [{"index": at, "relevance_score": each[2]} for at, each in vectors]
        return web.json_response({"results": sorted(results, key=lambda each: -each["relevance_score"])})

    async def _compute(self, texts):
        self.requests += 1
        self._active += 1
        try:
            await asyncio.sleep(0.05 * (len(texts) > 1))
            vectors = list(enumerate(self._vector(texts, at) for at in range(len(texts))))
            return vectors[:5] if "loses texts" in self.faults else vectors
        finally:
            self._active -= 1

    def _vector(self, texts, at):
        """A fault changes the last bit of one dimension."""
        seed = 0 if "constant" in self.faults else zlib.crc32(texts[at].encode())
        vector = np.array([(seed >> shift) % 9973 / 9973 for shift in range(4)], np.float32)
        drifts = {
            "pads": len(texts[at]) < max(map(len, texts)),
            "first row": at == 0,
            "merges requests": self._active > 1,
            "other weights": True,
        }
        if any(drifts.get(fault) for fault in self.faults):
            vector[2] = np.nextafter(vector[2], np.float32(2))
        return [float(str(value)) if "few digits" in self.faults else float(value) for value in vector]


def pooling_stand_in(task, *faults):
    stand_in = PoolingStandIn(faults)
    path, handler = ("/v1/embeddings", stand_in.embed) if task == "embed" else ("/v1/rerank", stand_in.rerank)
    return listening(stand_in, {path: handler})
