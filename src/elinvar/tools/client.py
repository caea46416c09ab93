"""A small client for the completions route of any OpenAI-compatible server."""

import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import msgspec

from elinvar.errors import ElinvarError

_SILENCE_LIMIT = 900


class ServerError(ElinvarError):
    """The server could not be reached, or answered with an error."""


@dataclass
class Timing:
    """When a request was sent and when each of its tokens came, in seconds."""

    sent: float
    arrivals: list[float] = field(default_factory=list)
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    """As the server counted them. One chunk may hold several."""


class Client:
    def __init__(self, session: aiohttp.ClientSession, root: str) -> None:
        self.root = root
        self.model: str | None = None
        self._session = session

    async def call(self, path: str, body: object = None) -> Any:
        async with self._open(path, body) as response:
            return _decode(await response.read())

    async def stream(
        self, body: dict[str, Any], timing: Timing, on_token: Callable[[], None] | None = None
    ) -> None:
        """Fills in `timing` as tokens arrive."""
        body = {"model": self.model, "stream": True, "stream_options": {"include_usage": True}} | body
        async with self._open("/v1/completions", body) as response:
            async for line in response.content:
                if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                    continue
                now, chunk = time.perf_counter(), _decode(line[5:])
                if chunk.get("error"):
                    raise ServerError(
                        f"{self.root} ended a stream with an error: {str(chunk['error'])[:300]!r}"
                    )
                if usage := chunk.get("usage"):
                    timing.prompt_tokens, timing.output_tokens = (
                        usage["prompt_tokens"],
                        usage["completion_tokens"],
                    )
                # Some servers close with a chunk that carries the finish reason and no token.
                choice = (chunk.get("choices") or [None])[0]
                if choice and (choice.get("text") or not choice.get("finish_reason") or not timing.arrivals):
                    timing.arrivals.append(now)
                    if on_token:
                        on_token()
        if not timing.arrivals:
            raise ServerError(f"{self.root} sent a stream without any token")

    @asynccontextmanager
    async def _open(self, path: str, body: object) -> AsyncIterator[aiohttp.ClientResponse]:
        url = self.root + path
        try:
            async with self._session.request(
                "GET" if body is None else "POST", url, json=body, allow_redirects=False
            ) as response:
                if response.status != 200:
                    raise ServerError(
                        f"{url} answered {response.status}: {(await response.text(errors='replace'))[:300]!r}"
                    )
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ServerError(f"{url} cannot be reached: {error or 'it timed out'}") from error


@asynccontextmanager
async def connect(url: str, model: str | None, api_key: str | None) -> AsyncIterator[Client]:
    """`url` may end in /v1. Without `model`, the server's first one is used."""
    root = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
        timeout=aiohttp.ClientTimeout(sock_connect=30, sock_read=_SILENCE_LIMIT),
    ) as session:
        client = Client(session, root)
        try:
            client.model = model or (await client.call("/v1/models"))["data"][0]["id"]
        except (LookupError, TypeError) as error:
            raise ServerError(f"{root}/v1/models lists no model; name one with --model") from error
        yield client


def _decode(data: bytes) -> Any:
    try:
        return msgspec.json.decode(data)
    except msgspec.DecodeError as error:
        raise ServerError(f"the server sent something other than JSON: {data[:100]!r}") from error
