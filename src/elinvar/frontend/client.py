"""The frontend's end of the engine: requests go to workers, and events come back to their subscribers.

An answer is a function of its request and its tokens so far, both of which are kept here. When a
worker is lost its requests are submitted again, and their streams go on as if nothing happened.
"""

import asyncio
import itertools
import logging
import time
from array import array
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

from elinvar.backend.cpu.turns import Seat
from elinvar.checkpoint.confinement import ANYWHERE
from elinvar.checkpoint.download import in_download_thread
from elinvar.checkpoint.folder import ModelFolder
from elinvar.engine.base import Events
from elinvar.errors import SetupError, UnavailableError
from elinvar.frontend.blame import CrashRecord
from elinvar.frontend.in_flight import InFlightRequest, PendingRequests
from elinvar.frontend.inputs import InputProcessor
from elinvar.frontend.placement import Placement, placement
from elinvar.frontend.progress import progress_bar
from elinvar.frontend.router import Router
from elinvar.frontend.subscription import Subscription
from elinvar.frontend.supervisor import Replica
from elinvar.frontend.updates.adapters import find_with_adapters, take_adapter
from elinvar.frontend.updates.catalog import Catalog, Item, WeightSet, key_of, remove_files
from elinvar.model.loading.loader import OnProgress, find_model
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


class Share(NamedTuple):
    """What one of several models gets from their registry."""

    name: str
    memory_bytes: int
    seat: Seat
    on_change: Callable[[], None]
    """Is called when the model may have become idle, wanted or unwanted."""


class EngineClient:
    """Starts the workers, and submits requests to them. It belongs to the event loop that starts it."""

    input_processor: InputProcessor
    """Exists once `start` has returned."""
    folder: ModelFolder
    placement: Placement
    """These two exist once `find` has returned."""
    catalog: Catalog
    """Exists once `launch` has begun."""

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
        """How often it has left memory since the start."""
        self.is_resident = True
        """Whether its memory is set aside for it, as it is while it loads or restarts."""
        self.last_used = 0.0
        self.adding: Item | None = None
        """What an update is giving to the workers, and has yet to put into the catalog."""
        self.on_drained: Callable[[], None] = lambda: None
        """Is called when the last request has ended."""
        self._adapters_at_start: dict[str | None, Path] = {}
        self._is_frozen = False
        self._share: Share | None = None
        self._is_reloading = False
        self._is_holding = False
        self._held: dict[int, InFlightRequest] = {}
        """Requests that wait for the model to come back into memory, or to leave it and come back."""
        self._awaiting_load: set[asyncio.Future[None]] = set()
        self._ids = itertools.count()
        self._in_flight: dict[int, InFlightRequest] = {}
        self._pending = PendingRequests()
        self._router = Router()
        self._next_slice: asyncio.TimerHandle | None = None

    @property
    def healthy(self) -> bool:
        """A model that loads on demand counts, since it takes requests."""
        return self.is_open and self.state not in ("restarting", "failed")

    @property
    def state(self) -> EngineState:
        if not self.is_open:
            return "unloaded" if self.loads else "loading"
        if not self.is_resident:
            return "unloaded"
        if any(replica.ready for replica in self.replicas):
            return "loaded"
        if self.failed:
            return "failed"
        return "loading" if self._is_reloading else "restarting"

    @property
    def memory_bytes(self) -> int:
        """What its weights and caches may take while it is loaded."""
        return sum(replica.memory_bytes for replica in self.replicas)

    @property
    def load_seconds(self) -> float:
        return max(replica.load_seconds for replica in self.replicas)

    @property
    def is_busy(self) -> bool:
        return len(self._in_flight) > len(self._held) or bool(self._awaiting_load or self.adding)

    @property
    def ready_replicas(self) -> list[Replica]:
        return [replica for replica in self.replicas if replica.ready]

    @property
    def is_wanted(self) -> bool:
        return bool(self._held or self._awaiting_load)

    @property
    def pending(self) -> int:
        """Samples that are waiting for a worker."""
        return sum(len(entry.sent) for entry in itertools.chain(self._pending, self._held.values()))

    async def start(self) -> None:
        """Finds the model, and has every replica load it."""
        await self.find()
        await self.launch(progress_bar("Loading"))

    async def find(self) -> None:
        """The first half of `start`. It may download."""
        found = await in_download_thread(find_with_adapters, self.model, self.options)
        self.model, self.options, self.folder, self._adapters_at_start = found
        options = self.options
        if options.draft_model:
            await in_download_thread(find_model, options.draft_model, None, None, "generate")
        self.placement = await asyncio.to_thread(placement, self.model, self.folder, options)

    async def launch(self, progress: AbstractContextManager[OnProgress], share: Share | None = None) -> None:
        """The second half of `start`."""
        folder = self.folder
        place = self.placement
        self._share = share
        if share:
            options = replace(place.load.options, memory_gb=share.memory_bytes / 1e9)
            place.load = messages.Load(place.load.model, options, share.seat)
        source = messages.WeightsSource(place.load.model, place.load.options.revision)
        self.catalog = Catalog(WeightSet(source))
        try:
            self.replicas = [Replica(place.launch, self) for _ in range(self.options.replicas)]
            self.launching.set()
            with progress as on_progress:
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
            await self._add_first_adapters()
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
        self._wake_those_awaiting_load()
        for item in self.catalog.items.values() if self.replicas else ():
            if isinstance(item, WeightSet) and item.snapshot:
                item.snapshot.remove()

    async def wait_closed(self) -> None:
        """Waits until the workers that `close` killed are gone."""
        for replica in self.replicas:
            await replica.wait_until_reaped()

    def fingerprint(self, adapter: str | None = None) -> str:
        """Of a request that is submitted before the next `await`."""
        return self.catalog.fingerprint(self.catalog.bind(adapter))

    def submit(
        self, requests: list[Request], streamed: bool = True, adapters: Sequence[str | None] = ()
    ) -> Subscription:
        """Sends the requests as one submission. They wait if a worker is being replaced, or is not loaded.

        `adapters` has a name for each, if any has one.
        """
        self._check_running()
        variants = [self.catalog.bind(name) for name in adapters] or [self.catalog.bind(None)] * len(requests)
        is_held = self._is_holding or not self.is_resident
        ids = [next(self._ids) for _ in requests]
        subscription = Subscription(requests, cancel=lambda: self._cancel(ids))
        for position, (request_id, request) in enumerate(zip(ids, requests, strict=True)):
            submission = ids[0]
            sent = {index: array("I") for index in range(request.params.n)}
            variant = variants[position]
            self.catalog.hold(variant)
            entry = InFlightRequest(
                request_id, request, submission, subscription, position, streamed, sent, variant
            )
            self._in_flight[request_id] = entry
            if is_held:
                self._held[request_id] = entry
            else:
                self._pending.add(entry)
            self.unfinished += request.sequences
        self._on_use()
        self._dispatch()
        return subscription

    def lacking(self, item: Item) -> list[Replica]:
        """Those that are ready. One that is restarting gets the whole catalog before it takes requests."""
        return [replica for replica in self.ready_replicas if key_of(item) not in replica.holdings.keys]

    def drop_unused(self) -> None:
        """Has the workers drop the weights and adapters that no request needs any more."""
        for item in self.catalog.take_unused():
            remove_files(item)
        needed = {*self.catalog.items, key_of(self.adding)} if self.adding else self.catalog.items
        for replica in self.ready_replicas:
            replica.holdings.keep_only(needed)
        if self._share:
            self._share.on_change()

    def cancel_all(self) -> None:
        self._cancel(list(self._in_flight))

    def set_frozen(self, is_frozen: bool) -> None:
        """While the workers are paused, requests wait here."""
        self._is_frozen = is_frozen
        self._dispatch()

    async def load(self) -> None:
        """Brings the model into memory, as a request would, and waits until it is there."""
        self._check_running()
        self._on_use()
        if self.state == "loaded":
            return
        attempt = asyncio.get_running_loop().create_future()
        self._awaiting_load.add(attempt)
        try:
            await attempt
        finally:
            self._awaiting_load.remove(attempt)
            self._on_use()
        self._check_running()

    def unload(self) -> None:
        """Has one of several models leave memory, if it is idle."""
        if self._share and self.is_resident and not self.is_busy:
            self.evict()
            self._share.on_change()

    def hold(self, is_held: bool) -> None:
        self._is_holding = is_held
        if self._held and not is_held:
            for entry in self._held.values():
                self._pending.add(entry)
            self._held.clear()
            self._dispatch()

    def evict(self, is_counted: bool = True) -> None:
        assert not self.is_busy
        if is_counted:
            self.evictions += 1
            self.log(logging.INFO, "Unloaded")
        self.is_resident = False
        self._is_reloading = False
        for replica in self.replicas:
            replica.unload()

    def reload(self, wait_for_room: Callable[[], Awaitable[None]]) -> None:
        self.is_resident = True
        self._is_reloading = True
        for replica in self.replicas:
            replica.reload(wait_for_room)
        self.hold(False)

    def log(self, level: int, message: str, exc_info: bool = False) -> None:
        """Logs a line, which names the model if there are several."""
        _log.log(level, "%s%s", f"{self._share.name}: " if self._share else "", message, exc_info=exc_info)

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
            self._wake_those_awaiting_load()
        elif self.state == "loaded":
            if self._is_reloading:
                self._is_reloading = False
                self.loads += 1
                self.log(logging.INFO, f"Loaded in {self.load_seconds:.1f} s")
            self._wake_those_awaiting_load()
        self._dispatch()

    @property
    def failed(self) -> bool:
        """No worker is left, and new ones keep failing to start."""
        return all(replica.failed_restarts >= _MAX_FAILED_RESTARTS for replica in self.replicas)

    @property
    def failure(self) -> str:
        """Why the engine has `failed`."""
        cause = self.replicas[0].failure
        if self._is_reloading:
            return f"the model left memory, and cannot be loaded again: {cause}"
        return f"the worker was lost, and a new one cannot start: {cause}"

    async def _add_first_adapters(self) -> None:
        info = self.catalog.weights.info
        for name, path in self._adapters_at_start.items():
            adapter = await asyncio.to_thread(
                take_adapter, path, None, self.folder, self.options, info, ANYWHERE
            )
            self.catalog.put_adapter(name, adapter)
            await asyncio.gather(*(replica.holdings.add(adapter) for replica in self.lacking(adapter)))

    def _check_running(self) -> None:
        if not self.is_open:
            raise UnavailableError("the engine is not running")
        if self.failed:
            raise UnavailableError(f"the engine is not running: {self.failure}")

    def _on_use(self) -> None:
        if self._share:
            self.last_used = time.monotonic()
            self._share.on_change()

    def _wake_those_awaiting_load(self) -> None:
        for attempt in self._awaiting_load:
            if not attempt.done():
                attempt.set_result(None)

    def _blame(self, lost: list[InFlightRequest], worker_exit: Exit, turn: messages.Turn | None) -> None:
        """Counts a crash against the request whose turn it was, or else against all that were lost."""
        for suspect in [entry for entry in lost if not turn or entry.id == turn.request_id]:
            suspect.crashes = suspect.crashes or CrashRecord()
            cause = suspect.crashes.on_crash(worker_exit, turn, len(suspect.sent))
            if not cause:
                continue
            self.log(logging.ERROR, f"A request has been failed: {cause}")
            self._end(suspect, "error", cause)
            if turn:
                # The crashes are explained, so the others are suspects no more.
                for entry in lost:
                    entry.crashes = None

    def _dispatch(self) -> None:
        """Sends pending requests to replicas for one slice of time, and comes back for the rest."""
        ready = self.ready_replicas
        if self._next_slice or self._is_frozen or not ready:
            return
        deadline = time.monotonic() + _SLICE_SECONDS
        while self._pending:
            free = [replica for replica in ready if not replica.is_congested]
            if not free or time.monotonic() > deadline:
                self._next_slice = asyncio.get_running_loop().call_later(_SLICE_SECONDS, self._resume)
                return
            entry = self._pending.pop()
            able = [replica for replica in ready if entry.variant.weights in replica.holdings.keys]
            if able:
                choices = [replica for replica in able if replica in free] or able
                self._send(entry, self._router.choose(entry.request, choices, entry.variant))
            else:
                self._pending.add(entry)
                self._end(
                    entry, "error", "the worker was lost, and this request's weights can no longer be read"
                )

    def _resume(self) -> None:
        self._next_slice = None
        self._dispatch()

    def _send(self, entry: InFlightRequest, replica: Replica) -> None:
        entry.replica = replica
        replica.requests.add(entry.id)
        sent = {index: tokens.tobytes() for index, tokens in entry.sent.items()}
        submit = messages.Submit(entry.id, entry.request, entry.submission, sent, entry.streamed)
        submit.variant = replica.holdings.local(entry.variant)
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

    def _deliver(self, entry: InFlightRequest, event: Event) -> None:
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

    def _forget(self, entry: InFlightRequest) -> None:
        del self._in_flight[entry.id]
        # The beams that are not among its samples.
        self.unfinished -= entry.request.sequences - entry.request.params.n
        if entry.replica:
            entry.replica.requests.discard(entry.id)
        elif entry.id in self._held:
            del self._held[entry.id]
        else:
            self._pending.remove(entry)
        if self.catalog.release(entry.variant):
            self.drop_unused()
        if not self._in_flight:
            self.on_drained()
        self._on_use()

    def _end(self, entry: InFlightRequest, reason: FinishReason, cause: str | None = None) -> None:
        """Ends a request's unfinished samples here, without a worker."""
        for index in list(entry.sent):
            self._deliver(entry, ending(entry.request, index, reason, cause))
