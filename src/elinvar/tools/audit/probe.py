"""Sends the audit's requests, in whichever dialect the server takes."""

import asyncio
import json
import secrets
import shlex
from collections.abc import Awaitable, Callable, Iterable
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from elinvar.tools.audit.answers import Reply
from elinvar.tools.bench.prompts import sample_text
from elinvar.tools.openai_client import Client, ServerError

Route = Literal["/v1/chat/completions", "/v1/completions"]
CHAT: Route = "/v1/chat/completions"
COMPLETIONS: Route = "/v1/completions"
PoolingRoute = Literal["/v1/embeddings", "/v1/rerank"]
EMBEDDINGS: PoolingRoute = "/v1/embeddings"
RERANK: PoolingRoute = "/v1/rerank"

_Result = TypeVar("_Result")
_SUBJECTS = (
    "a lighthouse keeper, a lost umbrella, the first railway, a patient heron, an old bakery, "
    "a winter market, two rival clocks, a paper boat, the last orchard, a night train, a borrowed ladder, "
    "a mountain goat, an empty theatre, a stubborn kite, the river ferry, a blue door"
)


@dataclass
class Request:
    """An HTTP request to the audited server."""

    path: Route | PoolingRoute
    body: dict[str, Any]

    def changed(self, **fields: Any) -> "Request":
        return Request(self.path, self.body | fields)

    def as_curl(self, root: str, has_key: bool) -> str:
        key = ' -H "Authorization: Bearer $ELINVAR_API_KEY"' if has_key else ""
        url = shlex.quote(root + self.path)
        body = shlex.quote(json.dumps(self.body))
        return f"curl {url}{key} -H 'Content-Type: application/json' -d {body}"


def story(number: int) -> str:
    """One of 16 prompts that any model answers at length, and in many ways."""
    return f"Write a long story about {_SUBJECTS.split(', ')[number]}. Once upon a time,"


def unseen_text(words: int) -> str:
    """A prompt that is in no cache."""
    passage = " ".join(sample_text().split()[:words])
    return f"{secrets.token_hex(4)}. {passage}\n\nExplain the passage above. It says that"


async def gather_all(work: Iterable[Awaitable[_Result]]) -> list[_Result]:
    """Like `asyncio.gather`, but waits for all even if one fails, so none runs into the next check."""
    results = []
    for result in await asyncio.gather(*work, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
        results.append(result)
    return results


class Probe:
    """Makes and sends requests for the checks, and keeps every reply."""

    def __init__(self, client: Client, max_pause: float) -> None:
        self.client = client
        self.max_pause = max_pause
        self.history: list[tuple[Request, Reply]] = []
        self.last_failed: Request | None = None
        self.path = CHAT
        self._logprob_fields: dict[str, Any] = {}
        self._stream_fields: dict[str, Any] = {}
        self.ignore_eos: dict[str, Any] = {}
        """Fields that keep an answer going to its limit, if the server has them."""

    async def detect_dialect(self) -> None:
        """Finds the route and the optional fields that the server takes. Raises if neither route answers."""
        try:
            await self.greet()
        except ServerError as error:
            if error.status is None:
                raise
            self.path = COMPLETIONS
            await self.greet()
        logprobs = {"logprobs": True, "top_logprobs": 1} if self.path == CHAT else {"logprobs": 1}
        self._logprob_fields = await self._if_accepted(logprobs)
        self.ignore_eos = await self._if_accepted({"ignore_eos": True})
        usage = {"stream": True, "stream_options": {"include_usage": True}}
        self._stream_fields = await self._if_accepted(usage) or {"stream": True}
        self.history.clear()

    async def greet(self, **fields: Any) -> None:
        await self.ask(self.request("Hello", max_tokens=1, **fields))

    def request(self, prompt: str, **fields: Any) -> Request:
        """A request in the server's dialect: greedy and short, unless `fields` say otherwise."""
        text = (
            {"messages": [{"role": "user", "content": prompt}]} if self.path == CHAT else {"prompt": prompt}
        )
        usual = {"model": self.client.model, **text, "max_tokens": 48, "temperature": 0}
        return Request(self.path, usual | self._logprob_fields | fields)

    def streamed(self, request: Request) -> Request:
        return request.changed(**self._stream_fields)

    async def ask(self, request: Request, on_text: Callable[[], None] | None = None) -> Reply:
        """Sends a request. `on_text` is called for each chunk of a stream that adds text."""
        reply = Reply(request.body.get("n", 1))
        try:
            if request.body.get("stream"):
                await self._stream(request, reply, on_text)
            else:
                reply.add(await self.client.call(request.path, request.body))
        except ServerError:
            self.last_failed = request
            raise
        self.history.append((request, reply))
        return reply

    async def _stream(self, request: Request, reply: Reply, on_text: Callable[[], None] | None) -> None:
        async with aclosing(self.client.chunks(request.path, request.body)) as chunks:
            async for chunk in chunks:
                length = len(reply.answer.text)
                reply.add(chunk)
                if on_text and len(reply.answer.text) > length:
                    on_text()

    async def _if_accepted(self, fields: dict[str, Any]) -> dict[str, Any]:
        """These fields if the server accepts them, and otherwise none."""
        try:
            await self.greet(**fields)
        except ServerError:
            return {}
        return fields
