"""Counts the requests that are on their way to the engine or from it, and refuses those beyond the room."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from elinvar.server.errors import ApiError
from elinvar.server.limits import Limits
from elinvar.server.preparation.preparer import LARGE_BODY_BYTES

# The bodies that are held at once may be as large as so many of the largest.
_LARGEST_BODIES = 4
# So many requests are prepared even when the queue is full, since not all of them will need it.
_SPARE_PREPARATIONS = 8
# So many bodies may wait to be decompressed, or to show which model they are for.
_MAX_INSPECTIONS = 4096

QUEUE_IS_FULL = "the queue is full (--max-queued-requests); try again shortly"


class Admission:
    def __init__(self, limits: Limits) -> None:
        self.draining = False
        """Whether the server is shutting down, and refuses new requests."""
        self.in_progress = 0
        """Requests that are being prepared, and replies that are being written."""
        self._max_held_bytes = _LARGEST_BODIES * max(limits.max_body_bytes, Limits.max_body_bytes)
        self._held_bytes = 0
        self._preparing: Counter[str | None] = Counter()

    @contextmanager
    def holding(self) -> Iterator[Callable[[int], None]]:
        """Gives a function that takes a body's size so far. A small body always has room."""
        held = 0

        def hold(size: int) -> None:
            nonlocal held
            if size <= LARGE_BODY_BYTES:
                return
            if self._held_bytes - held + size > self._max_held_bytes:
                raise ApiError(
                    429,
                    f"too many large bodies are arriving at once ({_LARGEST_BODIES} times "
                    "--max-body-bytes); try again shortly",
                )
            self._held_bytes += size - held
            held = size

        try:
            yield hold
        finally:
            self._held_bytes -= held

    @contextmanager
    def preparing(self, model: str | None, body_bytes: int, room: int) -> Iterator[None]:
        """A request takes one of the `room` places in its model's queue while it is prepared."""
        if self._preparing[model] >= max(room, 0) + _SPARE_PREPARATIONS:
            raise ApiError(429, QUEUE_IS_FULL)
        self._preparing[model] += 1
        try:
            with self.answering(), self.holding() as hold:
                hold(body_bytes)
                yield
        finally:
            self._preparing[model] -= 1

    def inspecting(self, body_bytes: int) -> AbstractContextManager[None]:
        """The same for a request whose model is not known yet."""
        return self.preparing(None, body_bytes, _MAX_INSPECTIONS)

    @contextmanager
    def answering(self) -> Iterator[None]:
        """Draining waits for the block."""
        self.in_progress += 1
        try:
            yield
        finally:
            self.in_progress -= 1
