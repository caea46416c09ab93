"""One client's texts or pairs in the engine, with their metrics and their one log line."""

import asyncio
import logging
import time

from elinvar.errors import UnavailableError
from elinvar.frontend.pooling.batch import PoolingBatch
from elinvar.frontend.pooling.results import WINDOW_REQUESTS, Floats, PoolingFailedError, gather
from elinvar.frontend.subscription import Subscription
from elinvar.request.events import Event
from elinvar.request.request import Request
from elinvar.server.admission import QUEUE_IS_FULL
from elinvar.server.calls import call_fields
from elinvar.server.errors import ApiError
from elinvar.server.service import Service
from elinvar.text.detokenizer import decode

_log = logging.getLogger("elinvar.requests")

# A window takes at most this part of the queue's free places, so many large requests still leave some.
_SHARES_OF_ROOM = 8


async def pool(service: Service, batch: PoolingBatch, protocol: str, request_id: str) -> Floats:
    """A vector or a score for each input. `protocol` and `request_id` label the metrics and the log line.

    Once it has begun, a full queue only slows it. Cancelling this cancels what is left.
    """
    if service.admission.draining:
        raise UnavailableError("the server is shutting down")
    if _room(service) <= 0:
        raise ApiError(429, QUEUE_IS_FULL)
    watcher = _Watcher(service, batch, protocol, request_id)
    try:
        with service.admission.answering():
            rows = await gather(batch, watcher.submit, lambda: _window_size(service))
    except asyncio.CancelledError:
        watcher.finish(finish_reason="cancelled")
        raise
    except UnavailableError as error:
        watcher.finish(finish_reason="error", error=str(error))
        if isinstance(error, PoolingFailedError):
            raise ApiError(500, str(error)) from None
        raise
    watcher.finish(finish_reason="stop")
    return rows


def _room(service: Service) -> int:
    return service.model.capacity - service.engine.unfinished


def _window_size(service: Service) -> int:
    return max(1, min(WINDOW_REQUESTS, _room(service) // _SHARES_OF_ROOM))


class _Watcher:
    """Counts the windows of one request as one."""

    def __init__(self, service: Service, batch: PoolingBatch, protocol: str, request_id: str) -> None:
        self._service = service
        self._batch = batch
        self._monitor = service.metrics.monitors[service.name]
        self._identity = {"id": request_id, "protocol": protocol, **call_fields()}
        self._started = time.monotonic()
        self._submitted_tokens = 0
        self._monitor.requests.labels(protocol).inc()

    def submit(self, requests: list[Request]) -> Subscription:
        subscription = self._service.engine.submit(requests, streamed=False)
        subscription.listener = self._count
        self._submitted_tokens += sum(len(request.prompt) for request in requests)
        return subscription

    def finish(self, **ending: str) -> None:
        seconds = time.monotonic() - self._started
        self._monitor.duration.observe(seconds)
        self._monitor.tokens.labels("prompt").inc(self._submitted_tokens)
        fields: dict[str, object] = {
            **self._identity,
            "inputs": len(self._batch),
            "prompt_tokens": self._submitted_tokens,
            "seconds": round(seconds, 3),
            **ending,
        }
        if self._batch.truncated:
            fields["truncated"] = self._batch.truncated
        if self._monitor.log_prompts:
            asyncio.get_running_loop().run_in_executor(None, self._log_with_prompts, fields)
        else:
            _log.info("request", extra={"fields": fields})

    def _count(self, position: int, event: Event) -> None:
        self._monitor.finished.labels(event.finish_reason).inc()

    def _log_with_prompts(self, fields: dict[str, object]) -> None:
        tokenizer = self._service.model.tokenizer
        fields["prompt"] = [decode(tokenizer, request.prompt) for request in self._batch]
        _log.info("request", extra={"fields": fields})
