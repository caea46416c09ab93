"""The events of requests that were submitted together."""

import asyncio
import time
from collections.abc import Callable
from typing import Self

from elinvar.request.events import Event
from elinvar.request.outputs import RequestOutput, add_event, empty_output
from elinvar.request.request import Request


class Subscription:
    """The events of one submission.

    Iterating gives those that have arrived since the last time, each with its request's position,
    until every sample has ended. Leaving its `with` block cancels what is left.
    """

    def __init__(self, requests: list[Request], cancel: Callable[[], None]) -> None:
        self.requests = requests
        self.outputs = [empty_output(request) for request in requests]
        """What iteration has given so far."""
        self.listener: Callable[[int, Event], None] | None = None
        """A callback for each event as it arrives, whether or not anyone is iterating."""
        self.submitted_at = time.monotonic()
        self.first_event_at = 0.0
        self.unfinished = sum(request.params.n for request in requests)
        """Samples whose last event has not arrived."""
        self.is_being_read = False
        """Whether someone is inside its `with` block."""
        self._cancel = cancel
        self._events: list[tuple[int, Event]] = []
        self._arrived = asyncio.Event()

    def deliver(self, position: int, event: Event) -> None:
        self.first_event_at = self.first_event_at or time.monotonic()
        self._events.append((position, event))
        if event.finish_reason:
            self.unfinished -= 1
        self._arrived.set()
        if self.listener:
            self.listener(position, event)

    def cancel(self) -> None:
        """Cancels the unfinished samples. Each still ends with an event."""
        if self.unfinished:
            self._cancel()

    async def collect(self) -> list[RequestOutput]:
        """Waits for every sample to end."""
        with self:
            async for _ in self:
                pass
        return self.outputs

    def __enter__(self) -> Self:
        self.is_being_read = True
        return self

    def __exit__(self, *error: object) -> None:
        self.is_being_read = False
        self.cancel()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[tuple[int, Event]]:
        while not self._events:
            if not self.unfinished:
                raise StopAsyncIteration
            self._arrived.clear()
            await self._arrived.wait()
        events, self._events = self._events, []
        for position, event in events:
            add_event(self.outputs[position], event)
        return events
