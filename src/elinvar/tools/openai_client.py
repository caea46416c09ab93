"""A small client for any OpenAI-compatible server."""

import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import msgspec
from aiohttp.http_exceptions import HttpProcessingError

from elinvar.errors import ElinvarError


class ServerError(ElinvarError):
    """The server could not be reached, or answered with an error."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status

    @property
    def is_refusal(self) -> bool:
        """Whether the server declined the request, rather than failed at it."""
        return self.status is not None and (400 <= self.status < 500 or self.status == 501)


@dataclass
class Timing:
    """When a request was sent and when each of its tokens came, in seconds."""

    sent: float
    arrivals: list[float] = field(default_factory=list)
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    """The server's own counts, since one chunk may hold several tokens."""


class Client:
    """Requests to one server. Every failure is raised as a `ServerError`."""

    def __init__(self, session: aiohttp.ClientSession, root: str) -> None:
        self.root = root
        self.model: str | None = None
        self._session = session

    async def call(self, path: str, body: object = None) -> Any:
        """Posts `body`, or without one sends a GET, and returns the JSON reply. Bytes go as they are."""
        async with self._open(path, body) as response:
            return _decode(await response.read())

    async def chunks(self, path: str, body: dict[str, Any]) -> AsyncGenerator[dict[str, Any], None]:
        """The server-sent events of a streamed answer."""
        async with self._open(path, body) as response:
            async for line in response.content:
                if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                    continue
                chunk = _decode(line[5:])
                if not isinstance(chunk, dict) or chunk.get("error"):
                    raise ServerError(f"{self.root} ended a stream with an error: {_reason(line[5:])!r}")
                yield chunk

    async def stream(
        self, body: dict[str, Any], timing: Timing, on_token: Callable[[], None] | None = None
    ) -> None:
        """Fills in `timing` as the tokens of a completion arrive."""
        body = {"model": self.model, "stream": True, "stream_options": {"include_usage": True}} | body
        async with aclosing(self.chunks("/v1/completions", body)) as chunks:
            async for chunk in chunks:
                if usage := chunk.get("usage"):
                    timing.prompt_tokens = usage["prompt_tokens"]
                    timing.output_tokens = usage["completion_tokens"]
                # Some servers close with a chunk that carries the finish reason and no token.
                choice = (chunk.get("choices") or [None])[0]
                if choice and (choice.get("text") or not choice.get("finish_reason") or not timing.arrivals):
                    timing.arrivals.append(time.perf_counter())
                    if on_token:
                        on_token()
        if not timing.arrivals:
            raise ServerError(f"{self.root} sent a stream without any token")

    @asynccontextmanager
    async def _open(self, path: str, body: object) -> AsyncIterator[aiohttp.ClientResponse]:
        url = self.root + path
        data = body if body is None or isinstance(body, bytes) else msgspec.json.encode(body)
        try:
            async with self._session.request(
                "GET" if data is None else "POST",
                url,
                data=data,
                headers={"Content-Type": "application/json"},
                allow_redirects=False,
            ) as response:
                if response.status != 200:
                    reason = _reason(await response.read())
                    cure = "; give its key with --api-key" if response.status == 401 else ""
                    raise ServerError(f"{url} answered {response.status}: {reason!r}{cure}", response.status)
                yield response
        # A malformed URL or key is a ValueError.
        except (aiohttp.ClientError, HttpProcessingError, TimeoutError, ValueError) as error:
            raise ServerError(f"{url} cannot be reached: {str(error) or 'it timed out'}") from error


@asynccontextmanager
async def connect(
    url: str, model: str | None, api_key: str | None, read_timeout: float = 900
) -> AsyncIterator[Client]:
    """Opens a client. `url` may end in /v1. Without `model`, the first that generates is used, if any."""
    root = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        headers={"Authorization": f"Bearer {api_key.strip()}"} if api_key else None,
        timeout=aiohttp.ClientTimeout(sock_connect=30, sock_read=read_timeout),
    ) as session:
        client = Client(session, root)
        try:
            client.model = model or _default_model((await client.call("/v1/models"))["data"])
        except (AttributeError, LookupError, TypeError) as error:
            raise ServerError(f"{root}/v1/models lists no model; name one with --model") from error
        yield client


def _default_model(cards: list[dict[str, Any]]) -> str:
    generators = [card for card in cards if card.get("task", "generate") == "generate"]
    name: str = (generators or cards)[0]["id"]
    return name


def _reason(body: bytes) -> str:
    """An error's message, or else how its body begins."""
    try:
        return str(msgspec.json.decode(body)["error"]["message"])[:300]
    except (ValueError, LookupError, TypeError):
        return body.decode(errors="replace").strip()[:300]


def _decode(data: bytes) -> Any:
    try:
        return msgspec.json.decode(data)
    except msgspec.DecodeError as error:
        raise ServerError(f"the server sent something other than JSON: {data[:100]!r}") from error
