"""Brings a request's model into memory, and times that."""

import time

from starlette.requests import Request

from elinvar.server.http import while_connected
from elinvar.server.protocols.ollama.reading import Loading
from elinvar.server.protocols.ollama.replies import nanoseconds
from elinvar.server.serializing import Json
from elinvar.server.service import Service


class Stopwatch:
    """Times one request, from when it is made."""

    def __init__(self) -> None:
        self._started = time.monotonic()
        self._load_seconds = 0.0

    async def load(self, service: Service, http: Request) -> None:
        before = time.monotonic()
        await _load(service, http)
        self._load_seconds = time.monotonic() - before

    def durations(self) -> Json:
        return {
            "total_duration": nanoseconds(time.monotonic() - self._started),
            "load_duration": nanoseconds(self._load_seconds),
        }


async def load_or_unload(service: Service, http: Request, asked: Loading) -> str:
    """Obeys a request without input, and returns its `done_reason`."""
    if asked.unloads:
        service.engine.unload()
        return "unload"
    await _load(service, http)
    return "load"


async def _load(service: Service, http: Request) -> None:
    if service.engine.state != "loaded":
        with service.admission.answering():
            await while_connected(http.receive, service.engine.load())
