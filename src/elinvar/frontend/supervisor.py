"""Keeps one worker running: it starts it, watches it, and replaces it when it dies or hangs."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Protocol, TypeAlias

from msgspec.structs import asdict

from elinvar.backend.devices import needs_gpu
from elinvar.engine.base import Events
from elinvar.errors import ElinvarError, SetupError
from elinvar.frontend.updates.catalog import Catalog, WeightSet
from elinvar.frontend.updates.holdings import Holdings
from elinvar.model.loading.loader import OnProgress
from elinvar.request.events import EngineInfo, Stats
from elinvar.request.fingerprint import differences
from elinvar.request.options import EngineOptions
from elinvar.worker import messages
from elinvar.worker.launcher import Exit, Worker
from elinvar.worker.messages import Command, Report, Turn

_LONGEST_RETRY_DELAY = 30
# A new worker says nothing until it has been placed and has imported its modules.
_LAUNCH_SECONDS = 120
# A killed worker that is stuck in the kernel holds up its replacement for this long at most.
_REAPING_SECONDS = 10


Launch: TypeAlias = Callable[[messages.Load, Callable[[Report], None], Callable[[Exit], None]], Worker]
"""Starts a worker for a model. It calls the first function with each report, and the second if it ends."""


class Owner(Protocol):
    """What a replica reports to."""

    catalog: Catalog

    def on_events(self, events: Events) -> None: ...

    def on_lost(self, replica: "Replica", worker_exit: Exit, turn: Turn | None) -> None:
        """All that was sent to the replica is gone. `turn` is the one that its worker was in."""

    def on_restart_attempt(self) -> None:
        """A replacement has become ready, or has failed to."""

    def log(self, level: int, message: str, exc_info: bool = False) -> None: ...


class Replica:
    """One copy of the model, across the workers that serve it in turn."""

    def __init__(self, launch: Launch, owner: Owner) -> None:
        self.ready = False
        self.stats = Stats()
        self.restarts = 0
        """How many of its workers were lost."""
        self.memory_bytes = 0
        self.load_seconds = 0.0
        """How long its last worker took to become ready."""
        self.failed_restarts = 0
        """Attempts in a row that have failed."""
        self.failure = ""
        """Why the last of them failed."""
        self.requests: set[int] = set()
        """The ids of the requests on its worker. The owner keeps this up to date."""
        self.holdings: Holdings
        """Its latest worker's. It exists once `start` has been called."""
        self._past_totals: Counter[str] = Counter()
        """The sums of the last stats that were heard from its earlier workers."""
        self._launch = launch
        self._owner = owner
        self._worker: Worker | None = None
        self._killed: Worker | None = None
        self._turn: Turn | None = None
        self._loaded: asyncio.Future[EngineInfo] | None = None
        self._restarting: asyncio.Task[None] | None = None
        self._watchdog: asyncio.TimerHandle | None = None
        self._deadline = 0.0
        self._warnings_at_start: set[str] = set()

    @property
    def is_congested(self) -> bool:
        """Whether its worker has much left to read."""
        return self._worker is not None and self._worker.is_congested

    def total(self, counter: str) -> int:
        """A counter of `Stats`, summed over all the workers that it has had."""
        return self._past_totals[counter] + int(getattr(self.stats, counter))

    async def start(self, load: messages.Load, on_progress: OnProgress) -> EngineInfo:
        """Starts the first worker, and waits until it is ready."""
        self._load = load
        self._on_progress = on_progress
        weights = self._owner.catalog.weights
        # The owner checks that all replicas agree.
        info = weights.info = await self._boot(weights)
        # A replacement must have the same context, whatever memory is free by then.
        # One of several models gets that from its fixed part of the budget.
        if not load.seat:
            self._load = messages.Load(load.model, _with_context_of(info, load.options))
        self._on_progress = lambda fraction: None
        self.ready = True
        return info

    def close(self) -> None:
        for waiting in (self._restarting, self._loaded):
            if waiting:
                waiting.cancel()
        self._kill()

    def unload(self) -> None:
        """Ends an idle worker, or the attempts to start one, until `reload`."""
        self.close()
        self._retire_stats()
        self.failed_restarts = 0

    def reload(self, wait_for_room: Callable[[], Awaitable[None]]) -> None:
        async def restart() -> None:
            await wait_for_room()
            await self._restart()

        self._restarting = asyncio.create_task(restart())

    async def wait_until_reaped(self) -> None:
        """Waits until the last worker that was killed is gone."""
        if self._killed:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_REAPING_SECONDS):
                    await self._killed.wait()

    def send(self, command: Command) -> None:
        if self._worker and self.ready:
            self._worker.send(command)
            self._expect_report(self._load.options.worker_timeout)

    def _send_control(self, control: messages.Control) -> None:
        if self._worker:
            self._worker.send(control)
            self._expect_report(self._load.options.worker_timeout)

    async def _boot(self, weights: WeightSet) -> EngineInfo:
        # A new worker sizes its cache by the memory that is free.
        await self.wait_until_reaped()
        self._turn = None
        self._launched_at = time.monotonic()
        self._loaded = asyncio.get_running_loop().create_future()
        self.holdings = Holdings(weights.key, self._send_control, lambda: self.is_congested)
        load = _with_weights(self._load, weights) if weights.snapshot else self._load
        try:
            self._worker = self._launch(load, self._on_report, self._on_exit)
            await self._worker.connect()
            if self._worker:
                self._worker.send(load)
                self._expect_report(_LAUNCH_SECONDS)
            return await self._loaded
        except BaseException:
            self._kill()
            raise

    async def _restart(self) -> None:
        while not self.ready:
            try:
                weights = self._owner.catalog.weights
                if changed := _changes(weights.info, await self._boot(weights)):
                    raise SetupError(
                        f"the model's files have changed ({changed}), so its answers would differ; "
                        "restore them, or restart the server"
                    )
                await self._catch_up()
                self.ready = True
                self.failed_restarts = 0
            except Exception as error:
                self._kill()
                is_expected = isinstance(error, ElinvarError | OSError)
                self._owner.log(logging.ERROR, f"A new worker could not start: {error}", not is_expected)
                self.failure = str(error)
                self.failed_restarts += 1
            self._owner.on_restart_attempt()
            if self.failed_restarts:
                await asyncio.sleep(min(2 ** (self.failed_restarts - 2), _LONGEST_RETRY_DELAY))

    async def _catch_up(self) -> None:
        """Gives a new worker the adapters, and the earlier weights that requests still run on."""
        catalog = self._owner.catalog
        gone: set[str] = set()
        while key := min(catalog.items.keys() - self.holdings.keys - gone, default=None):
            item = catalog.items[key]
            try:
                await self.holdings.add(item)
            except SetupError as error:
                if item is catalog.weights or not isinstance(item, WeightSet):
                    raise
                self._owner.log(logging.ERROR, f"A new worker could not load earlier weights: {error}")
                gone.add(key)
        self.holdings.keep_only(catalog.items)

    def _on_report(self, report: Report) -> None:
        options = self._load.options
        # Importing PyTorch and compiling a kernel hold the worker's GIL, and so hold up its heartbeat.
        is_compiling = not self.ready and needs_gpu(options.device)
        self._deadline = time.monotonic() + max(
            options.worker_timeout, _LAUNCH_SECONDS if is_compiling else 0
        )
        match report:
            case messages.Stepped(events, stats):
                self.stats = stats
                self._owner.on_events(events)
            case messages.Done():
                self.holdings.on_done(report)
            case messages.Working(turn):
                self._turn = turn
            case messages.Loading(fraction):
                self._on_progress(fraction)
            case messages.Warned(text) if text not in self._warnings_at_start:
                self._owner.log(logging.WARNING, text)
                if self._load.seat and not self.ready:
                    # They would come again at every load.
                    self._warnings_at_start.add(text)
            case messages.Ready(info, memory_bytes) if self._loaded and not self._loaded.done():
                # A worker with changed files is about to be refused, so the first one's size stays.
                self.memory_bytes = self.memory_bytes or memory_bytes
                self.load_seconds = time.monotonic() - self._launched_at
                self._loaded.set_result(info)
                self._stop_watching()
            case messages.Refused(cause) if self._loaded and not self._loaded.done():
                self._loaded.set_exception(SetupError(cause))

    def _on_exit(self, worker_exit: Exit) -> None:
        was_ready = self.ready
        self._kill()
        if self._loaded and not self._loaded.done():
            cause = "unless it said why above, memory may be short"
            self._loaded.set_exception(SetupError(f"the worker {worker_exit.how} while loading; {cause}"))
        elif was_ready:
            self._owner.log(logging.WARNING, f"The worker {worker_exit.how}; starting another")
            self.restarts += 1
            self._retire_stats()
            self._restarting = asyncio.create_task(self._restart())
            self._owner.on_lost(self, worker_exit, self._turn)

    def _retire_stats(self) -> None:
        self._past_totals.update(asdict(self.stats))
        self.stats = Stats()

    def _expect_report(self, seconds: float) -> None:
        """Arms the watchdog. It runs only while the worker owes a report, so an idle server never wakes."""
        if not self._watchdog:
            self._deadline = time.monotonic() + seconds
            self._watchdog = asyncio.get_running_loop().call_later(
                self._load.options.worker_timeout / 4, self._check_deadline
            )

    def _check_deadline(self) -> None:
        self._watchdog = None
        is_working = (self.requests and not self.holdings.is_paused) or self.holdings.is_owed_a_reply
        if self.ready and not is_working and not self.is_congested:
            return
        if (left := self._deadline - time.monotonic()) > 0:
            self._expect_report(left)
        elif self._worker:
            self._on_exit(Exit("fell silent (--worker-timeout)", is_fault=not self._worker.may_be_stopped))

    def _stop_watching(self) -> None:
        if self._watchdog:
            self._watchdog.cancel()
            self._watchdog = None

    def _kill(self) -> None:
        worker, self._worker = self._worker, None
        self.ready = False
        self._stop_watching()
        if worker:
            worker.kill()
            self.holdings.on_lost()
            self._killed = worker


def _with_context_of(info: EngineInfo, options: EngineOptions) -> EngineOptions:
    """For a model that pools, --max-model-len is in the fingerprint, so its cache is pinned instead."""
    if info.pooling:
        return replace(options, kv_cache_tokens=info.kv_cache_tokens or None)
    return replace(options, max_model_len=info.max_model_len)


def _with_weights(load: messages.Load, weights: WeightSet) -> messages.Load:
    """Weights of another size would leave room for another context, so that is pinned."""
    model, revision, tokenizer = weights.source
    options = replace(_with_context_of(weights.info, load.options), revision=revision, tokenizer=tokenizer)
    return messages.Load(model, options, load.seat, is_update=True)


def _changes(first: EngineInfo, later: EngineInfo) -> str:
    """What differs that requests rely on, if anything."""
    if later.fingerprint != first.fingerprint:
        return ", ".join(differences(first.fingerprint, later.fingerprint))
    return "context limit" if later.max_model_len != first.max_model_len else ""
