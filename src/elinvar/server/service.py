"""What every protocol is given: the engine, behind the server's limits and its monitor."""

import hmac
import re
import time
from collections.abc import Iterable
from typing import Any

from elinvar.errors import RequestError, UnavailableError
from elinvar.frontend.client import EngineClient
from elinvar.frontend.inputs import InputProcessor, Prompt
from elinvar.frontend.subscription import Subscription
from elinvar.request.request import Request
from elinvar.sampling.grammar import Grammar
from elinvar.sampling.params import SamplingParams
from elinvar.server.errors import ApiError
from elinvar.server.monitor import Monitor
from elinvar.server.options import Limits, ServerOptions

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

    @property
    def input_processor(self) -> InputProcessor:
        return self.engine.input_processor

    @property
    def healthy(self) -> bool:
        return self.engine.healthy and not self.draining

    @property
    def max_input_tokens(self) -> int:
        fitting = self.input_processor.info.max_model_len - 1
        return min(fitting, self.limits.max_input_tokens or fitting)

    @property
    def capacity(self) -> int:
        """The most samples that may be running or waiting."""
        return self.engine.options.max_num_seqs * len(self.engine.replicas) + self.limits.max_queued_requests

    def serves(self, model: str | None) -> bool:
        """A client may leave out the model or its owner, or send the name that it has by default."""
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
            scheme, _, token = str(value).partition(" ")
            given = (
                value
                if name == "x-api-key"
                else token
                if name == "authorization" and scheme.lower() == "bearer"
                else ""
            )
            if hmac.compare_digest(given.encode("latin-1", "replace"), expected):
                return
        raise ApiError(401, "this server needs its API key, as a bearer token or in x-api-key")

    def params(self, **given: Any) -> SamplingParams:
        params = self.input_processor.params(**given)
        self.limits.check("max_n", "n", params.n)
        self.limits.check("max_n", "beam_width", params.beam_width)
        for field, texts in (("stop", params.stop), ("bad_words", params.bad_words)):
            self.limits.check("max_stop_strings", field, len(texts))
            self.limits.check("max_stop_chars", field, max(map(len, texts), default=0))
        return params

    def check_batch(self, field: str, prompts: int, samples: int) -> None:
        """Refuses what could never be queued, before any work is spent on it."""
        self.limits.check("max_prompts", field, prompts)
        if prompts * samples > self.capacity:
            raise RequestError(
                field,
                f"asks for {prompts * samples} samples, but the queue holds {self.capacity} "
                "(--max-queued-requests)",
            )

    def encode(self, prompt: Prompt, field: str, add_special_tokens: bool = True) -> list[int]:
        """Slow for a long text, so it belongs in a thread."""
        if isinstance(prompt, str):
            self.limits.check("max_prompt_chars", field, len(prompt))
        return self.input_processor.encode(prompt, field, add_special_tokens)

    def request(
        self,
        prompt: list[int],
        params: SamplingParams,
        field: str,
        raw: bool = False,
        grammar: Grammar | None = None,
    ) -> Request:
        self.limits.check("max_input_tokens", field, len(prompt))
        return self.input_processor.request(prompt, params, field, raw, grammar)

    def submit(self, requests: list[Request], protocol: str, request_id: str, streamed: bool) -> Subscription:
        if self.draining:
            raise UnavailableError("the server is shutting down")
        samples = sum(request.params.n for request in requests)
        self.check_batch("n", 1, samples)
        if self.engine.unfinished + samples > self.capacity:
            raise ApiError(429, "the queue is full (--max-queued-requests); try again shortly")
        subscription = self.engine.submit(requests, streamed)
        self.monitor.watch(subscription, protocol, request_id, streamed)
        return subscription
