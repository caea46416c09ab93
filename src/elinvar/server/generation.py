"""One client's requests in the engine, as a protocol reads them."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self, TypeVar

from elinvar.frontend.answers import Answer
from elinvar.frontend.subscription import Arrived, Subscription
from elinvar.request.events import Event
from elinvar.request.outputs import is_scores
from elinvar.server.errors import CANCELLED, ApiError, failure_in
from elinvar.server.limits import Limits

_T = TypeVar("_T")

# Writing a reply from so many bytes of tokens takes a few milliseconds.
_LARGE_BYTES = 1 << 15
_BYTES_PER_PROMPT_TOKEN = 4
# They are few, since each competes with the event loop for the GIL.
_threads = ThreadPoolExecutor(2, "reply")


class Generation:
    """It counts every sample, and keeps only those of answers that are marked `is_kept`.

    Leaving its `with` block cancels what is left.
    """

    def __init__(
        self, subscription: Subscription, limits: Limits, on_event: Callable[[int, Event], None] | None = None
    ) -> None:
        self.subscription = subscription
        self.requests = subscription.requests
        self.answers = [Answer(request) for request in self.requests]
        self.prompt_tokens = sum(len(request.prompt) for request in self.requests)
        self.cached_tokens = 0
        self.is_being_read = False
        self._limits = limits
        self._on_event = on_event
        self._kept_bytes = 0
        self._has_overflowed = False
        subscription.listener = self._listen

    def __enter__(self) -> Self:
        self.is_being_read = True
        return self

    def __exit__(self, *error: object) -> None:
        self.is_being_read = False
        self.subscription.close()

    async def pages(self) -> AsyncGenerator[Arrived, None]:
        """The samples' events, a few at a time. The first that fails raises `ApiError` instead."""
        async for arrived in self.subscription:
            page: Arrived = []
            failure = None
            for position, event in arrived:
                if failure := failure_in(event):
                    break
                self._add(self.answers[position], event)
                if not is_scores(event):
                    page.append((position, event))
            if page:
                yield page
            if failure:
                raise failure
        if self._has_overflowed:
            raise ApiError(
                400,
                f"the reply has outgrown the {self._limits.max_request_mb} MB that --max-request-mb allows; "
                "set max_tokens, or stream it and read it as it comes",
            )
        if any(sample.finish_reason is None for answer in self.answers for sample in answer.samples):
            raise ApiError(CANCELLED, "the request was cancelled")

    async def collect(self) -> list[Answer]:
        """Waits for every sample to succeed, and keeps them all."""
        for answer in self.answers:
            answer.is_kept = True
        with self:
            async for _ in self.pages():
                pass
        return self.answers

    def forget_prompt_logprobs(self, position: int) -> None:
        answer = self.answers[position]
        self._kept_bytes -= answer.prompt_logprobs.nbytes
        answer.forget_prompt_logprobs()

    async def aside(self, function: Callable[..., _T], *arguments: Any) -> _T:
        """Calls a function whose time grows with the answers: in a thread, if they are large."""
        repeats = self.requests[0].sequences
        if self._kept_bytes + _BYTES_PER_PROMPT_TOKEN * self.prompt_tokens * repeats < _LARGE_BYTES:
            return function(*arguments)
        return await asyncio.get_running_loop().run_in_executor(_threads, function, *arguments)

    def _add(self, answer: Answer, event: Event) -> None:
        self._kept_bytes -= answer.kept_bytes
        self.cached_tokens -= answer.cached_tokens
        answer.add(event)
        self._kept_bytes += answer.kept_bytes
        self.cached_tokens += answer.cached_tokens

    def _listen(self, position: int, event: Event) -> None:
        subscription = self.subscription
        if self._on_event:
            self._on_event(position, event)
        if not subscription.unfinished:
            subscription.listener = None  # That breaks a cycle, so the answers are freed without the GC.
            return
        held_bytes = self._kept_bytes + subscription.unread_bytes
        if held_bytes > self._limits.max_request_bytes and not self._has_overflowed:
            self._has_overflowed = True
            # The engine's client is in the middle of delivering.
            asyncio.get_running_loop().call_soon(subscription.close)
