"""The staged engine: requests go to workers, and events come back to their subscribers.

An answer is a function of its request and its tokens so far, both of which are kept here. When a
worker is lost its requests are submitted again, and their streams go on as if nothing happened.
"""

import asyncio
import itertools
import logging
from dataclasses import dataclass

from elinvar.checkpoint.locate import locate
from elinvar.engine.engine import Events
from elinvar.errors import SetupError, UnavailableError
from elinvar.frontend.inputs import InputProcessor
from elinvar.frontend.placement import placement
from elinvar.frontend.progress import progress_bar
from elinvar.frontend.router import Router
from elinvar.frontend.subscription import Subscription
from elinvar.frontend.supervisor import Replica
from elinvar.request.events import Event, FinishReason
from elinvar.request.options import EngineOptions
from elinvar.request.outputs import ending
from elinvar.request.request import Request
from elinvar.text.tokenizer import Tokenizer
from elinvar.worker import messages

_log = logging.getLogger(__name__)

# A request fails once this many workers in a row died while it alone had yet to make progress.
_MAX_STRIKES = 3
# Waiting requests fail once every replica has failed to restart this often.
_MAX_FAILED_RESTARTS = 4


@dataclass(eq=False)
class _Flight:
    id: int
    request: Request
    submission: int
    subscription: Subscription
    position: int
    streamed: bool
    sent: dict[int, list[int]]
    """The tokens of each unfinished sample."""
    replica: Replica | None = None
    recovering: bool = False
    """It was on a worker that was lost, and has had no event since."""
    progressed: bool = False
    """It has had an event from its current worker."""
    strikes: int = 0
    cancelled: bool = False


class EngineClient:
    """Belongs to the event loop that starts it."""

    input_processor: InputProcessor

    def __init__(self, model: str, options: EngineOptions) -> None:
        self.model = model
        self.options = options
        self.replicas: list[Replica] = []
        self.unfinished = 0
        """Samples that have been submitted and have not ended."""
        self._open = False
        self._ids = itertools.count()
        self._flights: dict[int, _Flight] = {}
        self._pending: dict[int, _Flight] = {}
        self._router = Router()
        self._trials: set[Replica] = set()
        """Replicas that have a recovering request."""

    @property
    def healthy(self) -> bool:
        return self._open and any(replica.ready for replica in self.replicas)

    @property
    def pending(self) -> int:
        """Samples that are waiting for a worker."""
        return sum(len(flight.sent) for flight in self._pending.values())

    async def start(self) -> None:
        try:
            folder = await asyncio.to_thread(
                locate, self.model, self.options.revision, self.options.tokenizer
            )
            place = await asyncio.to_thread(placement, self.model, folder, self.options)
            self.replicas = [Replica(place.launch, self) for _ in range(self.options.replicas)]
            with progress_bar("Loading") as on_progress:
                starts = [replica.start(place.load, on_progress) for replica in self.replicas]
                tokenizer = asyncio.create_task(asyncio.to_thread(Tokenizer, folder))
                tokenizer.add_done_callback(lambda task: task.cancelled() or task.exception())
                info, *others = await asyncio.gather(*starts)
            if any(other.fingerprint != info.fingerprint for other in others):
                raise SetupError("the replicas have different weights; give every machine the same files")
            if any(other.max_model_len != info.max_model_len for other in others):
                raise SetupError(
                    "the replicas have memory for different contexts; choose one with --max-model-len"
                )
            self.input_processor = InputProcessor(folder, await tokenizer, self.options, info)
        except BaseException:
            self.close()
            raise
        self._open = True

    def close(self) -> None:
        self._open = False
        for replica in self.replicas:
            replica.close()
        for flight in list(self._flights.values()):
            self._end(flight, "error", "the engine was shut down")

    def submit(self, requests: list[Request], streamed: bool = True) -> Subscription:
        """Requests wait for a worker that is being replaced."""
        if not self._open or self.failed:
            raise UnavailableError("the engine is not running")
        ids = [next(self._ids) for _ in requests]
        subscription = Subscription(requests, cancel=lambda: self._cancel(ids))
        for position, (request_id, request) in enumerate(zip(ids, requests, strict=True)):
            sent: dict[int, list[int]] = {index: [] for index in range(request.params.n)}
            flight = _Flight(request_id, request, ids[0], subscription, position, streamed, sent)
            self._flights[request_id] = self._pending[request_id] = flight
            self.unfinished += len(sent)
        self._dispatch()
        return subscription

    def on_events(self, events: Events) -> None:
        for request_id, event in events:
            flight = self._flights[request_id]
            if flight.recovering and flight.replica:
                self._trials.discard(flight.replica)
            flight.recovering, flight.progressed, flight.strikes = False, True, 0
            self._deliver(flight, event)
        if self._pending:
            self._dispatch()

    def on_lost(self, replica: Replica) -> None:
        lost = [self._flights[request_id] for request_id in replica.requests]
        replica.requests.clear()
        self._trials.discard(replica)
        suspects = [flight for flight in lost if not flight.progressed]
        for flight in lost:
            flight.strikes += suspects == [flight]
            flight.replica, flight.recovering, flight.progressed = None, True, False
            self._pending[flight.id] = flight
            if flight.cancelled:
                self._end(flight, "cancelled")
            elif flight.strikes == _MAX_STRIKES:
                _log.error("A request ended %d workers in a row, and has been failed", _MAX_STRIKES)
                self._end(flight, "error", "this request keeps ending the worker process")
        self._pending = dict(sorted(self._pending.items(), key=lambda entry: (entry[1].strikes, entry[0])))
        self._dispatch()

    def on_attempt(self) -> None:
        if self.failed:
            for flight in list(self._pending.values()):
                self._end(flight, "error", "the worker was lost, and a new one cannot start")
        self._dispatch()

    @property
    def failed(self) -> bool:
        """No worker is left, and new ones keep failing to start."""
        return all(replica.failed_restarts >= _MAX_FAILED_RESTARTS for replica in self.replicas)

    def _dispatch(self) -> None:
        """Requests from a lost worker go back one at a time, each once those before it have made
        progress. Reading their prompts takes no longer that way, and if one of them is what kills
        workers, it is the only suspect. Other requests keep their place behind them."""
        ready = [replica for replica in self.replicas if replica.ready]
        while self._pending:
            flight = next(iter(self._pending.values()))
            if flight.recovering:
                free = [r for r in ready if all(self._flights[other].progressed for other in r.requests)]
            else:
                free = [replica for replica in ready if replica not in self._trials]
            if not free:
                return
            flight.replica = self._router.choose(flight.request, free)
            flight.replica.requests.add(flight.id)
            flight.replica.send(
                messages.Submit(flight.id, flight.request, flight.submission, flight.sent, flight.streamed)
            )
            del self._pending[flight.id]
            if flight.recovering:
                self._trials.add(flight.replica)

    def _cancel(self, ids: list[int]) -> None:
        for flight in [self._flights[request_id] for request_id in ids if request_id in self._flights]:
            if not flight.replica:
                self._end(flight, "cancelled")
            elif not flight.cancelled:
                flight.cancelled = True
                flight.replica.send(messages.Cancel(flight.id))
        self._dispatch()

    def _deliver(self, flight: _Flight, event: Event) -> None:
        if event.finish_reason:
            self.unfinished -= 1
            del flight.sent[event.index]
        elif event.token_id is not None:
            flight.sent[event.index].append(event.token_id)
        if not flight.sent:
            del self._flights[flight.id]
            self._pending.pop(flight.id, None)
            if flight.replica:
                flight.replica.requests.discard(flight.id)
        flight.subscription.deliver(flight.position, event)

    def _end(self, flight: _Flight, reason: FinishReason, cause: str | None = None) -> None:
        for index in list(flight.sent):
            self._deliver(flight, ending(flight.request, index, reason, cause))
