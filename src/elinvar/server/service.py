"""What every protocol is given: the engine, behind the server's limits and its monitor."""

import hmac
import re
import time
from collections.abc import Iterable
from functools import cached_property
from typing import Any
from weakref import WeakSet

from elinvar.errors import RequestError, UnavailableError
from elinvar.frontend.client import EngineClient
from elinvar.frontend.inputs import InputProcessor
from elinvar.frontend.subscription import Subscription
from elinvar.request.events import EngineInfo
from elinvar.request.request import Request
from elinvar.server.errors import ApiError
from elinvar.server.limits import Limits
from elinvar.server.monitor import Monitor
from elinvar.server.options import ServerOptions
from elinvar.text.tokenizer import Tokenizer

# TGI's clients send placeholders, and agent frameworks a hosted model's name.
_DEFAULT_NAMES = re.compile(r"tgi|dummy|(gpt-[3-9]|claude-).*")


class Service:
    def __init__(self, engine: EngineClient, options: ServerOptions, limits: Limits) -> None:
        self.engine = engine
        self.options = options
        self.limits = limits
        self.name = options.served_model_name or engine.model
        self.monitor = Monitor(engine, options)
        self.started = int(time.time())
        self.draining = False
        self._subscriptions: WeakSet[Subscription] = WeakSet()

    @cached_property
    def input_processor(self) -> InputProcessor:
        """The engine's input processor, under the server's limits."""
        return self.engine.input_processor.with_limits(self.limits)

    @property
    def tokenizer(self) -> Tokenizer:
        return self.engine.input_processor.tokenizer

    @property
    def info(self) -> EngineInfo:
        return self.engine.input_processor.info

    @property
    def healthy(self) -> bool:
        return self.engine.healthy and not self.draining

    @property
    def is_answering(self) -> bool:
        """Whether any answer is still being computed, or being passed on to its client."""
        return self.engine.unfinished > 0 or any(each.is_being_read for each in self._subscriptions)

    @property
    def max_input_tokens(self) -> int:
        fitting = self.info.max_model_len - 1
        return min(fitting, self.limits.max_input_tokens or fitting)

    @property
    def capacity(self) -> int:
        """The most samples that may be running or waiting."""
        return self.engine.options.max_num_seqs * len(self.engine.replicas) + self.limits.max_queued_requests

    def serves(self, model: str | None) -> bool:
        """Whether a name means this model. A client may leave out it or its owner, or send a default."""
        return (
            not model
            or self.options.like_tgi
            or bool(_DEFAULT_NAMES.fullmatch(model))
            or model in (self.name, self.name.rstrip("/").rpartition("/")[2])
        )

    def authorize(self, headers: Iterable[tuple[str, Any]]) -> None:
        """Takes the key as a bearer token or as x-api-key, from HTTP headers or gRPC metadata."""
        if self.options.api_key is None:
            return
        expected = self.options.api_key.encode()
        for name, value in headers:
            if hmac.compare_digest(_key_in(name, str(value)).encode("latin-1", "replace"), expected):
                return
        raise ApiError(401, "this server needs its API key, as a bearer token or in x-api-key")

    def check_batch(self, field: str, prompts: int, samples: int) -> None:
        """Refuses what could never be queued, before any work is spent on it."""
        self.limits.check("max_prompts", field, prompts)
        if prompts * samples > self.capacity:
            raise RequestError(
                field,
                f"asks for {prompts * samples} samples, but the queue holds {self.capacity} "
                "(--max-queued-requests)",
            )

    def submit(self, requests: list[Request], protocol: str, request_id: str, streamed: bool) -> Subscription:
        """Queues the requests together. `protocol` and `request_id` label their metrics and log line."""
        if self.draining:
            raise UnavailableError("the server is shutting down")
        samples = sum(request.params.n for request in requests)
        self.check_batch("n", 1, samples)
        if self.engine.unfinished + samples > self.capacity:
            raise ApiError(429, "the queue is full (--max-queued-requests); try again shortly")
        subscription = self.engine.submit(requests, streamed)
        self._subscriptions.add(subscription)
        self.monitor.watch(subscription, protocol, request_id, streamed)
        return subscription


def _key_in(header: str, value: str) -> str:
    """The API key that a header carries, or ""."""
    if header == "x-api-key":
        return value
    scheme, _, token = value.partition(" ")
    return token if header == "authorization" and scheme.lower() == "bearer" else ""
