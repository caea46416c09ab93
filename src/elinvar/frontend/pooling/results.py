"""Runs a batch through the engine, and gathers its vectors or scores."""

from collections import deque
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from elinvar.errors import UnavailableError
from elinvar.frontend.pooling.batch import PoolingBatch
from elinvar.frontend.subscription import Subscription
from elinvar.request.events import Event
from elinvar.request.request import Request

Floats: TypeAlias = NDArray[np.float32]

# Submitting a window takes the event loop a few milliseconds, and one is work for several steps.
WINDOW_REQUESTS = 256
_WINDOW_TOKENS = 1 << 14
_COSINES_AT_ONCE = 64


class PoolingFailedError(UnavailableError):
    """An input ended without its result."""


class Results:
    def __init__(self, batch: PoolingBatch) -> None:
        self.rows: Floats = np.empty((len(batch), batch.width), np.float32)

    def add(self, position: int, event: Event) -> None:
        if event._pooled is None:
            raise PoolingFailedError(f"input {position} failed: {event.stop_reason or event.finish_reason}")
        self.rows[position] = np.frombuffer(event._pooled, "<f4")


async def gather(
    batch: PoolingBatch,
    submit: Callable[[list[Request]], Subscription],
    window_size: Callable[[], int] = lambda: WINDOW_REQUESTS,
) -> Floats:
    """A row for each request. Cancelling this cancels them.

    The engine has about two windows at a time, so it never runs dry, and its queue stays short.
    """
    results = Results(batch)
    windows: deque[tuple[int, Subscription]] = deque()
    submitted = 0

    def top_up() -> None:
        nonlocal submitted
        while submitted < len(batch):
            if windows and sum(window.unfinished for _, window in windows) > len(windows[-1][1].requests):
                return
            requests = _window(batch, submitted, window_size())
            windows.append((submitted, submit(requests)))
            submitted += len(requests)

    try:
        top_up()
        while windows:
            start, oldest = windows[0]
            async for arrived in oldest:
                for position, event in arrived:
                    results.add(start + position, event)
                top_up()
            windows.popleft()
    finally:
        for _, window in windows:
            window.close()
    return results.rows


def _window(batch: PoolingBatch, start: int, size: int) -> list[Request]:
    requests: list[Request] = []
    tokens = 0
    for index in range(start, min(start + size, len(batch))):
        requests.append(batch[index])
        tokens += len(requests[-1].prompt)
        if tokens >= _WINDOW_TOKENS:
            break
    return requests


def ranking(scores: Floats, top_n: int | None = None) -> list[int]:
    """The indices of the best scores, in order. Of equal ones, the earlier comes first."""
    order: list[int] = np.argsort(-scores.ravel(), kind="stable")[:top_n].tolist()
    return order


def cosines(queries: Floats, documents: Floats) -> Floats:
    """Each document's with its query, or with the only one. That of a zero vector is 0."""
    queries = np.broadcast_to(queries, documents.shape)
    scores = np.zeros(len(documents), np.float32)
    for start in range(0, len(documents), _COSINES_AT_ONCE):
        part = slice(start, start + _COSINES_AT_ONCE)
        first, second = queries[part], documents[part]
        lengths = np.sqrt(_dots(first, first) * _dots(second, second))
        np.divide(_dots(first, second), lengths, out=scores[part], where=lengths > 0)
    return scores


def _dots(first: Floats, second: Floats) -> NDArray[np.float64]:
    """In float64 the products are exact. A running sum adds them in order, on any instruction set."""
    return np.cumsum(first.astype(np.float64) * second, axis=1)[:, -1]
