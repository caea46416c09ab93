"""The frontend's end of the engine: requests go to workers, and events come back to their subscribers.

An answer is a function of its request and its tokens so far, both of which are kept here. When a
worker is lost its requests are submitted again, and their streams go on as if nothing happened.
"""

import asyncio
import itertools
import logging
import time
from array import array
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, TypeAlias

from elinvar.checkpoint.download import in_download_thread
from elinvar.engine.base import Events
from elinvar.errors import SetupError, UnavailableError
from elinvar.frontend.blame import CrashRecord
from elinvar.frontend.inputs import InputProcessor
from elinvar.frontend.placement import placement
from elinvar.frontend.progress import progress_bar
from elinvar.frontend.router import Router
from elinvar.frontend.subscription import Subscription
from elinvar.frontend.supervisor import Replica
from elinvar.model.loading.loader import find_model
from elinvar.request.events import Event, FinishReason
from elinvar.request.fingerprint import check_same_files, differences
from elinvar.request.options import EngineOptions
from elinvar.request.outputs import ending
from elinvar.request.request import Request
from elinvar.text.tokenizer import Tokenizer
from elinvar.worker import messages
from elinvar.worker.launcher import Exit

_log = logging.getLogger(__name__)

# Sending requests to workers gives way to the event loop's other work after this long.
_SLICE_SECONDS = 0.005
# Waiting requests fail once every replica has failed to restart this often.
_MAX_FAILED_RESTARTS = 4

EngineState: TypeAlias = Literal["loaded", "loading", "unloaded", "restarting", "failed"]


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
    sent: "dict[int, array[int]]"
    """The tokens of each unfinished sample."""
    replica: Replica | None = None
    """None while it waits for a worker."""
    crashes: CrashRecord | None = None
    """None unless it may have caused a crash."""
    cancelled: bool = False


class _PendingRequests:
    """The requests that wait for a worker. Submissions take turns, so a small one passes a large one."""

    def __init__(self) -> None:
        self._by_submission: OrderedDict[int, OrderedDict[int, _InFlightRequest]] = OrderedDict()

    def __bool__(self) -> bool:
        return bool(self._by_submission)

    def __iter__(self) -> Iterator[_InFlightRequest]:
        return (entry for entries in self._by_submission.values() for entry in entries.values())

    def add(self, entry: _InFlightRequest) -> None:
        self._by_submission.setdefault(entry.submission, OrderedDict())[entry.id] = entry

    def remove(self, entry: _InFlightRequest) -> None:
        entries = self._by_submission[entry.submission]
        del entries[entry.id]
        if not entries:
            del self._by_submission[entry.submission]

    def pop(self) -> _InFlightRequest:
        submission, entries = next(iter(self._by_submission.items()))
        self._by_submission.move_to_end(submission)
        entry = next(iter(entries.values()))
        self.remove(entry)
        return entry


class EngineClient:
    """Starts the workers, and submits requests to them. It belongs to the event loop that starts it."""

    input_processor: InputProcessor
    """Exists once `start` has returned."""

    def __init__(self, model: str, options: EngineOptions) -> None:
        self.model = model
        self.options = options
        self.replicas: list[Replica] = []
        self.unfinished = 0
        """Sequences, of samples or of beams, that have been submitted and have not ended."""
        self.is_open = False
        self.launching = asyncio.Event()
        """Is set once the model is found, and its workers are starting."""
        self.loads = 0
        """How often the model has been brought into memory, not counting restarts after a crash."""
        self.evictions = 0
        """How often it has left memory for another."""
        self.memory_bytes = 0
        """What its weights and caches may take while it is loaded."""
        self._ids = itertools.count()
        self._in_flight: dict[int, _InFlightRequest] = {}
        self._pending = _PendingRequests()
        self._router = Router()
        self._next_slice: asyncio.TimerHandle | None = None

    @property
    def healthy(self) -> bool:
        return self.is_open and any(replica.ready for replica in self.replicas)

    @property
    def state(self) -> EngineState:
        if not self.is_open:
            return "unloaded" if self.loads else "loading"
        if self.failed:
            return "failed"
        return "loaded" if self.healthy else "restarting"

    @property
    def pending(self) -> int:
        """Samples that are waiting for a worker."""
        return sum(len(entry.sent) for entry in self._pending)

    async def start(self) -> None:
        """Finds the model, and has every replica load it."""
        try:
            folder = await in_download_thread(
                find_model, self.model, self.options.revision, self.options.tokenizer, self.options.task
            )
            if self.options.draft_model:
                await in_download_thread(find_model, self.options.draft_model, None, None, "generate")
            place = await asyncio.to_thread(placement, self.model, folder, self.options)
            self.replicas = [Replica(place.launch, self) for _ in range(self.options.replicas)]
            self.launching.set()
            with progress_bar("Loading") as on_progress:
                starts = [replica.start(place.load, on_progress) for replica in self.replicas]
                tokenizer = asyncio.create_task(asyncio.to_thread(Tokenizer, folder))
                # If a replica fails first, asyncio must not log this task's error as unretrieved.
                tokenizer.add_done_callback(lambda task: task.cancelled() or task.exception())
                info, *others = await asyncio.gather(*starts)
            for other in others:
                if other.fingerprint != info.fingerprint:
                    differing = ", ".join(differences(info.fingerprint, other.fingerprint))
                    raise SetupError(f"the replicas differ ({differing}); give every machine the same files")
            if any(other.max_model_len != info.max_model_len for other in others):
                raise SetupError(
                    "the replicas have memory for different contexts; choose one with --max-model-len"
                )
            check_same_files(info.fingerprint, folder, await tokenizer, self.options)
            self.input_processor = InputProcessor(folder, await tokenizer, self.options, info)
        except BaseException:
            self.close()
            raise
        self.loads += 1
        self.is_open = True

    def close(self) -> None:
        """Kills the workers. Unfinished samples end with an error."""
        self.is_open = False
        for replica in self.replicas:
            replica.close()
        for entry in list(self._in_flight.values()):
            self._end(entry, "error", "the engine was shut down")

    async def wait_closed(self) -> None:
        """Waits until the workers that `close` killed are gone."""
        for replica in self.replicas:
            await replica.wait_until_reaped()

    def submit(self, requests: list[Request], streamed: bool = True) -> Subscription:
        """Sends the requests as one submission. They wait if a worker is being replaced."""
        if not self.is_open:
            raise UnavailableError("the engine is not running")
        if self.failed:
            raise UnavailableError(f"the engine is not running: {self.failure}")
        ids = [next(self._ids) for _ in requests]
        subscription = Subscription(requests, cancel=lambda: self._cancel(ids))
        for position, (request_id, request) in enumerate(zip(ids, requests, strict=True)):
            submission = ids[0]
            sent = {index: array("I") for index in range(request.params.n)}
            entry = _InFlightRequest(request_id, request, submission, subscription, position, streamed, sent)
            self._in_flight[request_id] = entry
            self._pending.add(entry)
            self.unfinished += request.sequences
        self._dispatch()
        return subscription

    def on_events(self, events: Events) -> None:
        for request_id, event in events:
            self._deliver(self._in_flight[request_id], event)

    def on_lost(self, replica: Replica, worker_exit: Exit, turn: messages.Turn | None) -> None:
        """Makes all of a lost worker's requests wait for another, but for one that is to blame."""
        lost = [self._in_flight[request_id] for request_id in sorted(replica.requests)]
        replica.requests.clear()
        for entry in lost:
            entry.replica = None
            self._pending.add(entry)
            if entry.cancelled:
                self._end(entry, "cancelled")
        self._blame([entry for entry in lost if not entry.cancelled], worker_exit, turn)
        self._dispatch()

    def on_restart_attempt(self) -> None:
        if self.failed:
            for entry in list(self._pending):
                self._end(entry, "error", self.failure)
        self._dispatch()

    @property
    def failed(self) -> bool:
        """No worker is left, and new ones keep failing to start."""
        return all(replica.failed_restarts >= _MAX_FAILED_RESTARTS for replica in self.replicas)

    @property
    def failure(self) -> str:
        """Why the engine has `failed`."""
        return f"the worker was lost, and a new one cannot start: {self.replicas[0].failure}"

    def _blame(self, lost: list[_InFlightRequest], worker_exit: Exit, turn: messages.Turn | None) -> None:
        """Counts a crash against the request whose turn it was, or else against all that were lost."""
        for suspect in [entry for entry in lost if not turn or entry.id == turn.request_id]:
            suspect.crashes = suspect.crashes or CrashRecord()
            cause = suspect.crashes.on_crash(worker_exit, turn, len(suspect.sent))
            if not cause:
                continue
            _log.error("A request has been failed: %s", cause)
            self._end(suspect, "error", cause)
            if turn:
                # The crashes are explained, so the others are suspects no more.
                for entry in lost:
                    entry.crashes = None

    def _dispatch(self) -> None:
        """Sends pending requests to replicas for one slice of time, and comes back for the rest."""
        ready = [replica for replica in self.replicas if replica.ready]
        if self._next_slice or not ready:
            return
        deadline = time.monotonic() + _SLICE_SECONDS
        while self._pending:
            free = [replica for replica in ready if not replica.is_congested]
            if not free or time.monotonic() > deadline:
                self._next_slice = asyncio.get_running_loop().call_later(_SLICE_SECONDS, self._resume)
                return
            entry = self._pending.pop()
            self._send(entry, self._router.choose(entry.request, free))

    def _resume(self) -> None:
        self._next_slice = None
        self._dispatch()

    def _send(self, entry: _InFlightRequest, replica: Replica) -> None:
        entry.replica = replica
        replica.requests.add(entry.id)
        sent = {index: tokens.tobytes() for index, tokens in entry.sent.items()}
        submit = messages.Submit(entry.id, entry.request, entry.submission, sent, entry.streamed)
        if entry.crashes:
            # No event is held back, so that after another crash it resumes just where that came.
            submit.streamed = True
            submit.isolated_tokens = entry.crashes.isolated_tokens(len(sent))
        replica.send(submit)

    def _cancel(self, ids: list[int]) -> None:
        for entry in [self._in_flight[request_id] for request_id in ids if request_id in self._in_flight]:
            if not entry.replica:
                self._end(entry, "cancelled")
            elif not entry.cancelled:
                entry.cancelled = True
                entry.replica.send(messages.Cancel(entry.id))

    def _deliver(self, entry: _InFlightRequest, event: Event) -> None:
        if event.finish_reason:
            self.unfinished -= 1
            del entry.sent[event.index]
            if not entry.sent:
                self._forget(entry)
        elif event.token_id is not None:
            entry.sent[event.index].append(event.token_id)
            if entry.crashes:
                entry.crashes.on_token()
        entry.subscription.deliver(entry.position, event)

    def _forget(self, entry: _InFlightRequest) -> None:
        del self._in_flight[entry.id]
        # The beams that are not among its samples.
        self.unfinished -= entry.request.sequences - entry.request.params.n
        if entry.replica:
            entry.replica.requests.discard(entry.id)
        else:
            self._pending.remove(entry)

    def _end(self, entry: _InFlightRequest, reason: FinishReason, cause: str | None = None) -> None:
        """Ends a request's unfinished samples here, without a worker."""
        for index in list(entry.sent):
            self._deliver(entry, ending(entry.request, index, reason, cause))
