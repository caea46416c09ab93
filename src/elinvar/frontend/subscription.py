"""The events of requests that were submitted together."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from typing import Self, TypeAlias

import msgspec

from elinvar.frontend.packed import PackedList
from elinvar.request.events import Event
from elinvar.request.request import Request

Arrived: TypeAlias = list[tuple[int, Event]]
"""Events, each with its request's position."""

_ARRIVED = msgspec.msgpack.Decoder(tuple[int, Event])
# A page of events takes a few milliseconds to pass on.
_PAGE_EVENTS = 64
_PAGE_BYTES = 1 << 16


class Subscription:
    """The events of one submission. It forgets each once it has been read.

    Iterating gives those that have arrived, a page at a time, until every sample has ended.
    Leaving its `with` block cancels what is left.
    """

    def __init__(self, requests: list[Request], cancel: Callable[[], None]) -> None:
        self.requests = requests
        self.listener: Callable[[int, Event], None] | None = None
        """A callback for each event as it arrives, whether or not anyone is iterating."""
        self.submitted_at = time.monotonic()
        self.first_event_at = 0.0
        self.unfinished = sum(request.params.n for request in requests)
        """Samples whose last event has not arrived."""
        self.unread_bytes = 0
        self._cancel = cancel
        self._is_closed = False
        self._pages: deque[PackedList[tuple[int, Event]]] = deque()
        self._arrived = asyncio.Event()

    def deliver(self, position: int, event: Event) -> None:
        self.first_event_at = self.first_event_at or time.monotonic()
        if event.finish_reason:
            self.unfinished -= 1
        if not self._is_closed:
            self._store(position, event)
        if self.listener:
            self.listener(position, event)

    def cancel(self) -> None:
        """Cancels the unfinished samples. Each still ends with an event."""
        if self.unfinished:
            self._cancel()

    def close(self) -> None:
        """Cancels the unfinished samples, and drops their events. Iteration ends."""
        self._is_closed = True
        self._pages.clear()
        self.unread_bytes = 0
        self._arrived.set()
        self.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Arrived:
        if self._pages:
            await asyncio.sleep(0)  # Other tasks get a turn between the pages of a backlog.
        while not self._pages:
            if self._is_closed or not self.unfinished:
                raise StopAsyncIteration
            self._arrived.clear()
            await self._arrived.wait()
        page = self._pages.popleft()
        self.unread_bytes -= page.nbytes
        return list(page)

    def _store(self, position: int, event: Event) -> None:
        pages = self._pages
        if not pages or len(pages[-1]) == _PAGE_EVENTS or pages[-1].nbytes > _PAGE_BYTES:
            pages.append(PackedList(_ARRIVED))
        before = pages[-1].nbytes
        pages[-1].append((position, event))
        self.unread_bytes += pages[-1].nbytes - before
        self._arrived.set()
