"""The staged engine: requests go to a worker process, and events come back to their subscribers."""

import asyncio
import itertools
import logging
from dataclasses import dataclass

from elinvar.checkpoint.locate import locate
from elinvar.engine import messages
from elinvar.engine.events import EngineInfo, Event, FinishReason, Request, Stats
from elinvar.engine.options import EngineOptions
from elinvar.engine.process import WorkerProcess
from elinvar.engine.progress import progress_bar
from elinvar.engine.resolver import Resolver
from elinvar.engine.subscription import Subscription
from elinvar.errors import SetupError, UnavailableError
from elinvar.model.loader import OnProgress
from elinvar.text.tokenizer import Tokenizer

_log = logging.getLogger(__name__)


@dataclass
class _Flight:
    subscription: Subscription
    position: int
    unfinished: set[int]


class StagedEngine:
    """Belongs to the event loop that starts it."""

    resolver: Resolver

    def __init__(self, model: str, options: EngineOptions) -> None:
        self.model = model
        self.options = options
        self.stats = Stats()
        self.healthy = False
        self.worker: WorkerProcess | None = None
        self._ids = itertools.count()
        self._flights: dict[int, _Flight] = {}
        self._on_progress: OnProgress = lambda fraction: None

    async def start(self) -> None:
        self._ready: asyncio.Future[EngineInfo] = asyncio.get_running_loop().create_future()
        self.worker = WorkerProcess(self._on_report, self._on_exit)
        try:
            await self.worker.connect()
            folder = await asyncio.to_thread(locate, self.model, self.options.revision)
            self.worker.send(messages.Load(str(folder.path), self.options))
            with progress_bar("Loading") as self._on_progress:
                info = await self._ready
            self.resolver = Resolver(folder, await asyncio.to_thread(Tokenizer, folder), self.options, info)
        except BaseException:
            self.close()
            raise
        self.healthy = True

    def close(self) -> None:
        self.healthy = False
        if self.worker:
            self.worker.kill()
            self.worker = None
        self._end_all("error", "the engine was shut down")

    def submit(self, requests: list[Request]) -> Subscription:
        if not self.healthy or not self.worker:
            raise UnavailableError("the engine is not running")
        ids = [next(self._ids) for _ in requests]
        subscription = Subscription(requests, cancel=lambda: self._cancel(ids))
        self.worker.send(messages.Submit(list(zip(ids, requests, strict=True))))
        for position, (request_id, request) in enumerate(zip(ids, requests, strict=True)):
            self._flights[request_id] = _Flight(subscription, position, set(range(request.params.n)))
        return subscription

    def _cancel(self, ids: list[int]) -> None:
        if self.worker:
            self.worker.send(messages.Cancel(ids))

    def _on_report(self, report: messages.Report) -> None:
        match report:
            case messages.Stepped(events, stats):
                self.stats = stats
                for request_id, event in events:
                    self._deliver(request_id, event)
            case messages.Loading(fraction):
                self._on_progress(fraction)
            case messages.Warned(text):
                _log.warning("%s", text)
            case messages.Ready(info):
                self._ready.set_result(info)
            case messages.Refused(cause):
                self._ready.set_exception(SetupError(cause))

    def _on_exit(self, how: str) -> None:
        if not self._ready.done():
            self._ready.set_exception(SetupError(f"the worker process {how} while loading; is memory short?"))
        elif self.healthy:
            _log.error("The worker process %s", how)
        self.healthy = False
        self._end_all("error", f"the worker process {how}")

    def _deliver(self, request_id: int, event: Event) -> None:
        flight = self._flights[request_id]
        flight.subscription.deliver(flight.position, event)
        if event.finish_reason:
            flight.unfinished.remove(event.index)
            if not flight.unfinished:
                del self._flights[request_id]

    def _end_all(self, reason: FinishReason, cause: str) -> None:
        for request_id, flight in list(self._flights.items()):
            for index in sorted(flight.unfinished):
                seed = flight.subscription.outputs[flight.position].outputs[index].seed
                self._deliver(
                    request_id, Event(index=index, seed=seed, finish_reason=reason, stop_reason=cause)
                )
