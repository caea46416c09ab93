"""Turns arriving requests into jobs. The slow ones are built beside the steps, so no stream waits."""

from concurrent import futures
from typing import NamedTuple

from elinvar.engine.jobs.factory import Arrival, JobFactory
from elinvar.engine.jobs.job import Job
from elinvar.request.events import Event, FinishReason
from elinvar.request.outputs import ending
from elinvar.sampling.matcher import GrammarError

# With nothing else to run, a step waits this long, and its caller can then take new requests.
_PATIENCE = 0.01


class Prepared(NamedTuple):
    """A request's job, or else the events that end it."""

    request_id: int
    job: Job | None
    endings: list[Event]


class Arrivals:
    def __init__(self, factory: JobFactory) -> None:
        self._factory = factory
        # Two, so that one slow grammar does not hold up the others.
        self._threads = futures.ThreadPoolExecutor(2, "grammar")
        self._pending: dict[int, tuple[Arrival, futures.Future[Prepared]]] = {}

    def __len__(self) -> int:
        return len(self._pending)

    def __contains__(self, request_id: int) -> bool:
        return request_id in self._pending

    def add(self, arrival: Arrival) -> list[Prepared]:
        """Returns it if it is ready at once. Otherwise `ready` will."""
        if not self._factory.is_slow(arrival):
            return [self._prepare(arrival)]
        self._pending[arrival.id] = (arrival, self._threads.submit(self._prepare, arrival))
        return []

    def cancel(self, request_id: int) -> list[Event]:
        arrival, future = self._pending.pop(request_id)
        future.cancel()
        return _endings(arrival, "cancelled")

    def ready(self, wait: bool) -> list[Prepared]:
        """Those that have become ready, in their order of arrival."""
        pending = [future for _, future in self._pending.values()]
        if wait:
            futures.wait(pending, _PATIENCE, futures.FIRST_COMPLETED)
        ready = [future.result() for future in pending if future.done()]
        for prepared in ready:
            del self._pending[prepared.request_id]
        return ready

    def _prepare(self, arrival: Arrival) -> Prepared:
        try:
            return Prepared(arrival.id, self._factory.build(arrival), [])
        except GrammarError as error:
            return Prepared(arrival.id, None, _endings(arrival, "error", str(error)))


def _endings(arrival: Arrival, reason: FinishReason, detail: str | None = None) -> list[Event]:
    return [ending(arrival.request, index, reason, detail) for index in arrival.sent]
