"""The frontend's end of the engine: requests go to workers, and events come back to their subscribers.

An answer is a function of its request and its tokens so far, both of which are kept here. When a
worker is lost its requests are submitted again, and their streams go on as if nothing happened.
"""

import asyncio
import itertools
import logging
from dataclasses import dataclass

from elinvar.checkpoint.download import in_download_thread
from elinvar.engine.engine import Events
from elinvar.errors import SetupError, UnavailableError
from elinvar.frontend.inputs import InputProcessor
from elinvar.frontend.placement import placement
from elinvar.frontend.progress import progress_bar
from elinvar.frontend.router import Router
from elinvar.frontend.subscription import Subscription
from elinvar.frontend.supervisor import Replica
from elinvar.model.loading.loader import find_model
from elinvar.request.events import Event, FinishReason
from elinvar.request.options import EngineOptions
from elinvar.request.outputs import ending
from elinvar.request.request import Request
from elinvar.text.tokenizer import Tokenizer
from elinvar.worker import messages

_log = logging.getLogger(__name__)

# A request fails once this many workers in a row died while it alone had yet to make progress.
_MAX_BLAMED_CRASHES = 3
# Waiting requests fail once every replica has failed to restart this often.
_MAX_FAILED_RESTARTS = 4


@dataclass(eq=False)
class _InFlightRequest:
    """A request that has not ended, with all that is needed to submit it again."""

    id: int
    request: Request
    submission: int
    subscription: Subscription
    position: int
    """Its place among the subscription's requests."""
    streamed: bool
    sent: dict[int, list[int]]
    """The tokens of each unfinished sample."""
    replica: Replica | None = None
    """None while it waits for a worker."""
    recovering: bool = False
    """It was on a worker that was lost, and has had no event since."""
    progressed: bool = False
    """It has had an event from its current worker."""
    blamed_crashes: int = 0
    """Workers in a row that died with it as the only suspect."""
    cancelled: bool = False


class EngineClient:
    """Starts the workers, and submits requests to them. It belongs to the event loop that starts it."""

    input_processor: InputProcessor
    """Exists once `start` has returned."""

    def __init__(self, model: str, options: EngineOptions) -> None:
        self.model = model
        self.options = options
        self.replicas: list[Replica] = []
        self.unfinished = 0
        """Samples that have been submitted and have not ended."""
        self.is_open = False
        self._ids = itertools.count()
        self._in_flight: dict[int, _InFlightRequest] = {}
        self._pending: dict[int, _InFlightRequest] = {}
        """The in-flight requests that wait for a worker, in the order in which they will go."""
        self._router = Router()
        self._recovering_replicas: set[Replica] = set()
        """Replicas that have a recovering request."""

    @property
    def healthy(self) -> bool:
        return self.is_open and any(replica.ready for replica in self.replicas)

    @property
    def pending(self) -> int:
        """Samples that are waiting for a worker."""
        return sum(len(entry.sent) for entry in self._pending.values())

    async def start(self) -> None:
        """Finds the model, and has every replica load it."""
        try:
            folder = await in_download_thread(
                find_model, self.model, self.options.revision, self.options.tokenizer
            )
            place = await asyncio.to_thread(placement, self.model, folder, self.options)
            self.replicas = [Replica(place.launch, self) for _ in range(self.options.replicas)]
            with progress_bar("Loading") as on_progress:
                starts = [replica.start(place.load, on_progress) for replica in self.replicas]
                tokenizer = asyncio.create_task(asyncio.to_thread(Tokenizer, folder))
                # If a replica fails first, asyncio must not log this task's error as unretrieved.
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
        self.is_open = True

    def close(self) -> None:
        """Kills the workers. Unfinished samples end with an error."""
        self.is_open = False
        for replica in self.replicas:
            replica.close()
        for entry in list(self._in_flight.values()):
            self._end(entry, "error", "the engine was shut down")

    def submit(self, requests: list[Request], streamed: bool = True) -> Subscription:
        """Sends the requests as one submission. They wait if a worker is being replaced."""
        if not self.is_open or self.failed:
            raise UnavailableError("the engine is not running")
        ids = [next(self._ids) for _ in requests]
        subscription = Subscription(requests, cancel=lambda: self._cancel(ids))
        for position, (request_id, request) in enumerate(zip(ids, requests, strict=True)):
            submission = ids[0]
            sent: dict[int, list[int]] = {index: [] for index in range(request.params.n)}
            entry = _InFlightRequest(request_id, request, submission, subscription, position, streamed, sent)
            self._in_flight[request_id] = entry
            self._pending[request_id] = entry
            self.unfinished += len(sent)
        self._dispatch()
        return subscription

    def on_events(self, events: Events) -> None:
        for request_id, event in events:
            entry = self._in_flight[request_id]
            if entry.recovering and entry.replica:
                self._recovering_replicas.discard(entry.replica)
            entry.recovering = False
            entry.progressed = True
            entry.blamed_crashes = 0
            self._deliver(entry, event)
        if self._pending:
            self._dispatch()

    def on_lost(self, replica: Replica) -> None:
        lost = [self._in_flight[request_id] for request_id in replica.requests]
        replica.requests.clear()
        self._recovering_replicas.discard(replica)
        suspects = [entry for entry in lost if not entry.progressed]
        if len(suspects) == 1:
            suspects[0].blamed_crashes += 1
        for entry in lost:
            entry.replica = None
            entry.recovering = True
            entry.progressed = False
            self._pending[entry.id] = entry
            if entry.cancelled:
                self._end(entry, "cancelled")
            elif entry.blamed_crashes == _MAX_BLAMED_CRASHES:
                _log.error("A request ended %d workers in a row, and has been failed", _MAX_BLAMED_CRASHES)
                self._end(entry, "error", "this request keeps ending the worker process")
        in_order = sorted(self._pending.values(), key=lambda entry: (entry.blamed_crashes, entry.id))
        self._pending = {entry.id: entry for entry in in_order}
        self._dispatch()

    def on_restart_attempt(self) -> None:
        if self.failed:
            for entry in list(self._pending.values()):
                self._end(entry, "error", "the worker was lost, and a new one cannot start")
        self._dispatch()

    @property
    def failed(self) -> bool:
        """No worker is left, and new ones keep failing to start."""
        return all(replica.failed_restarts >= _MAX_FAILED_RESTARTS for replica in self.replicas)

    def _dispatch(self) -> None:
        """Sends pending requests to replicas, in order.

        Requests from a lost worker go back one at a time, each once those before it have made
        progress. Their prefill takes no longer that way, and if one of them is what kills workers,
        it is the only suspect. Other requests keep their place behind them.
        """
        ready = [replica for replica in self.replicas if replica.ready]
        while self._pending:
            entry = next(iter(self._pending.values()))
            if entry.recovering:
                free = [replica for replica in ready if self._all_progressed(replica)]
            else:
                free = [replica for replica in ready if replica not in self._recovering_replicas]
            if not free:
                return
            entry.replica = self._router.choose(entry.request, free)
            entry.replica.requests.add(entry.id)
            entry.replica.send(
                messages.Submit(entry.id, entry.request, entry.submission, entry.sent, entry.streamed)
            )
            del self._pending[entry.id]
            if entry.recovering:
                self._recovering_replicas.add(entry.replica)

    def _all_progressed(self, replica: Replica) -> bool:
        return all(self._in_flight[request_id].progressed for request_id in replica.requests)

    def _cancel(self, ids: list[int]) -> None:
        for entry in [self._in_flight[request_id] for request_id in ids if request_id in self._in_flight]:
            if not entry.replica:
                self._end(entry, "cancelled")
            elif not entry.cancelled:
                entry.cancelled = True
                entry.replica.send(messages.Cancel(entry.id))
        self._dispatch()

    def _deliver(self, entry: _InFlightRequest, event: Event) -> None:
        if event.finish_reason:
            self.unfinished -= 1
            del entry.sent[event.index]
        elif event.token_id is not None:
            entry.sent[event.index].append(event.token_id)
        if not entry.sent:
            del self._in_flight[entry.id]
            self._pending.pop(entry.id, None)
            if entry.replica:
                entry.replica.requests.discard(entry.id)
        entry.subscription.deliver(entry.position, event)

    def _end(self, entry: _InFlightRequest, reason: FinishReason, cause: str | None = None) -> None:
        """Ends a request's unfinished samples here, without a worker."""
        for index in list(entry.sent):
            self._deliver(entry, ending(entry.request, index, reason, cause))
