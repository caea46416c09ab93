"""Asks an embedder for vectors or a reranker for scores, and says how two of those differ."""

from array import array
from collections.abc import Sequence
from typing import Annotated, Any, Self, TypeAlias

import msgspec

from elinvar.tools.audit.answers import Difference, common_prefix_length
from elinvar.tools.audit.probe import EMBEDDINGS, RERANK, PoolingRoute, Request
from elinvar.tools.bench.prompts import sample_text
from elinvar.tools.openai_client import Client, ServerError

Values: TypeAlias = list[float]
"""A vector, or a score alone, rounded to float32: servers print the same bits with more or fewer digits."""

_QUERY = "What does the passage say?"
# Lengths that differ much, so that a server which pads does. All fit a short context.
_WORDS = (1, 40, 3, 26, 8, 48, 2, 17, 12, 33, 5, 21)


class _Embedding(msgspec.Struct):
    index: int
    embedding: Annotated[list[float], msgspec.Meta(min_length=1)]


class _Embeddings(msgspec.Struct):
    data: list[_Embedding]


class _Score(msgspec.Struct):
    index: int
    relevance_score: float


class _Scores(msgspec.Struct):
    results: list[_Score]


def passages(start: int = 0) -> list[str]:
    """Twelve texts of mixed length. Another `start` gives other texts."""
    words = sample_text().split()
    return [" ".join(words[start + 40 * index :][:count]) for index, count in enumerate(_WORDS)]


class PoolingProbe:
    """Makes and sends requests to one of the two routes."""

    def __init__(self, client: Client, path: PoolingRoute) -> None:
        self.client = client
        self.last_failed: Request | None = None
        self.noun = "vector" if path == EMBEDDINGS else "score"
        self.path = path

    @classmethod
    async def detect(cls, client: Client) -> Self | None:
        """The probe for the route that answers. An embedder may also rerank, so its own route goes first."""
        for path in (EMBEDDINGS, RERANK):
            probe = cls(client, path)
            try:
                await probe.greet()
            except ServerError:
                continue
            return probe
        return None

    async def greet(self) -> None:
        await self.ask(self.request(["Hello"]))

    def request(self, texts: Sequence[str]) -> Request:
        if self.path == EMBEDDINGS:
            body: dict[str, Any] = {"input": list(texts), "encoding_format": "float"}
        else:
            body = {"query": _QUERY, "documents": list(texts), "top_n": len(texts)}
        return Request(self.path, {"model": self.client.model, **body})

    async def ask(self, request: Request) -> list[Values]:
        """The result for each of the request's texts, in their order."""
        try:
            return _results(request, await self.client.call(request.path, request.body))
        except ServerError:
            self.last_failed = request
            raise

    async def ask_alone(self, texts: Sequence[str]) -> list[Values]:
        """The same, from one request after another."""
        return [(await self.ask(self.request([text])))[0] for text in texts]


def _results(request: Request, content: Any) -> list[Values]:
    try:
        if request.path == EMBEDDINGS:
            pairs = [(each.index, each.embedding) for each in msgspec.convert(content, _Embeddings).data]
        else:
            pairs = [
                (each.index, [each.relevance_score]) for each in msgspec.convert(content, _Scores).results
            ]
    except msgspec.ValidationError as error:
        raise ServerError(f"the server's answer is not in the form of {request.path}: {error}") from error
    texts = request.body.get("input" if request.path == EMBEDDINGS else "documents")
    count = len(texts) if isinstance(texts, list) else 1
    if sorted(index for index, _ in pairs) != list(range(count)):
        raise ServerError(f"the server did not give exactly one result for each of {count} texts")
    return [array("f", values).tolist() for _, values in sorted(pairs)]


def values_difference(expected: Values, found: Values) -> Difference | None:
    """The first value whose bits differ."""
    if len(expected) != len(found):
        return Difference("the number of dimensions", None, len(expected), len(found))
    at = common_prefix_length(_bits(expected), _bits(found))
    if at == len(expected):
        return None
    if len(expected) == 1:
        return Difference("the score", None, expected[0], found[0])
    return Difference("dimension", at, expected[at], found[at])


def _bits(values: Values) -> Sequence[int]:
    return array("I", array("f", values).tobytes())
