"""Runs requests that may have crashed a worker by themselves, so that the next crash shows which did."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from elinvar.engine.base import BaseEngine, Events
from elinvar.engine.scheduling.batch import Batch, ScheduledChunk
from elinvar.worker.messages import Report, Turn, Working


class Suspects:
    """Gives each suspect a forward pass of its own within every step, and tells the frontend first.

    Nobody waits for a suspect to finish, and no bit changes, since bits do not depend on the batch.
    """

    def __init__(self, engine: BaseEngine, send: Callable[[Report], None]) -> None:
        self._engine = engine
        self._send = send
        self._tokens_left: dict[int, int] = {}
        """By request id, the tokens that a suspect must generate before it joins the others."""
        self._last_turns: dict[int, Turn] = {}
        engine.surround_tasks(self._turn)

    def adding(self, request_id: int, isolated_tokens: int) -> AbstractContextManager[None]:
        """Surrounds a request's arrival in the engine, which may crash it too."""
        if isolated_tokens:
            self._tokens_left[request_id] = isolated_tokens
            self._last_turns[request_id] = Turn(request_id, 0, 0)
        return self._turn(request_id)

    def split(self, batch: Batch) -> Iterator[Batch]:
        """A batch of all that is not suspected, and then one for each suspect."""
        if not self._tokens_left:
            yield batch
            return
        shared: list[ScheduledChunk] = []
        isolated: dict[int, list[ScheduledChunk]] = {}
        for chunk in batch.chunks:
            if chunk.sequence.request_id in self._tokens_left:
                isolated.setdefault(chunk.sequence.request_id, []).append(chunk)
            else:
                shared.append(chunk)
        copies = batch.copies
        if shared:
            yield Batch(shared, copies)
            copies = []
        for request_id, chunks in isolated.items():
            first = min(chunk.start for chunk in chunks)
            last = max(chunk.end for chunk in chunks) - 1
            self._last_turns[request_id] = Turn(request_id, first, last)
            with self._turn(request_id):
                yield Batch(chunks, copies)
            copies = []

    def observe(self, events: Events) -> None:
        """Releases the suspects that have generated their tokens, or have ended."""
        if not self._tokens_left:
            return
        for request_id, event in events:
            if request_id not in self._tokens_left:
                continue
            if event.token_id is not None:
                self._tokens_left[request_id] -= 1
            if not self._tokens_left[request_id] or request_id not in self._engine:
                del self._tokens_left[request_id]
                del self._last_turns[request_id]

    @contextmanager
    def _turn(self, request_id: int) -> Iterator[None]:
        """Surrounds work for one request. After an exception the turn stays open, as evidence."""
        turn = self._last_turns.get(request_id)
        if turn:
            self._send(Working(turn))
        yield
        if turn:
            self._send(Working(None))
