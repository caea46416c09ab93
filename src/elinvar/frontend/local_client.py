"""`LLM`'s end of the engine, which runs in its callers' own threads."""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field

from elinvar.backend.base import Variant
from elinvar.engine.base import Events
from elinvar.errors import UnavailableError
from elinvar.frontend.local_updater import LocalUpdater
from elinvar.frontend.pauser import PauseMode, check_mode
from elinvar.frontend.pooling.batch import PoolingBatch
from elinvar.frontend.updates.adapters import FoundModel
from elinvar.frontend.updates.catalog import local_key
from elinvar.request.events import Event
from elinvar.request.outputs import ScoreGatherer
from elinvar.request.request import Request
from elinvar.worker.build import Built


@dataclass(eq=False)
class _Call:
    variants: dict[str | None, Variant]
    """By the adapters' names."""
    positions: dict[int, int] = field(default_factory=dict)
    """By the ids of its requests."""
    inbox: deque[tuple[int, Event]] = field(default_factory=deque)


class LocalClient:
    def __init__(self, found: FoundModel, built: Built) -> None:
        self._engine = built.engine
        self._window = 2 * found.options.max_num_seqs
        """A short queue keeps scheduling cheap, however many prompts there are."""
        self._ids = itertools.count()
        self._calls: dict[int, _Call] = {}
        """By request id."""
        self._ended: deque[_Call] = deque()
        """Calls that have ended, for the next step to forget."""
        self._paused_by: int | None = None
        """A thread's id."""
        self._lock = threading.Condition(threading.Lock())
        self.updater = LocalUpdater(found, built, self._lock)
        self._catalog = self.updater.catalog

    @property
    def fingerprint(self) -> str:
        with self._lock:
            return self._catalog.fingerprint(self._catalog.bind(None))

    @property
    def adapters(self) -> dict[str, str]:
        with self._lock:
            return self._catalog.fingerprints()

    def run(
        self,
        requests: list[Request] | PoolingBatch,
        adapters: Sequence[str | None] = (),
        on_bound: Callable[[list[str]], None] = lambda fingerprints: None,
    ) -> Generator[tuple[int, Event], None, None]:
        """Yields each event with its request's position. Whichever caller needs one steps for everyone.

        `adapters` has a name for each request, if any has one. All run on the weights of one moment.
        """
        call = self._begin(adapters, on_bound)
        added = 0
        gatherers: dict[int, ScoreGatherer] = {}
        unfinished = 0
        try:
            while added < len(requests) or unfinished:
                with self._lock:
                    while not call.inbox and self._paused_by:
                        self._wait_for_resume()
                    while added < len(requests) and unfinished < self._window:
                        request = requests[added]
                        request_id = next(self._ids)
                        call.positions[request_id] = added
                        gatherers[request_id] = ScoreGatherer(request)
                        self._calls[request_id] = call
                        weights, adapter = call.variants[adapters[added] if adapters else None]
                        variant = Variant(local_key(weights, self.updater.first_weights), adapter)
                        self._engine.add(request_id, request, id(call), variant=variant)
                        unfinished += request.params.n
                        added += 1
                    if not call.inbox:
                        self._step()
                while call.inbox:
                    request_id, event = call.inbox.popleft()
                    if event.finish_reason:
                        unfinished -= 1
                    if shown := gatherers[request_id].take(event):
                        yield call.positions[request_id], shown
        finally:
            # The garbage collector may run this in the middle of a step, so it cannot take the lock.
            self._ended.append(call)
        with self._lock:
            self._forget_ended()

    def pause(self, mode: PauseMode) -> None:
        check_mode(mode)
        with self._lock:
            self._paused_by = threading.get_ident()
            self._forget_ended()
            if mode == "abort":
                for request_id in self._calls:
                    self._deliver(self._engine.cancel(request_id))
            while mode != "keep" and self._engine.busy:
                self._deliver(self._engine.step())
            self._lock.notify_all()

    def resume(self) -> None:
        with self._lock:
            self._paused_by = None
            self._lock.notify_all()

    def reset_prefix_cache(self) -> None:
        with self._lock:
            self._forget_ended()
            self._engine.discard_prefixes()

    def _begin(self, adapters: Sequence[str | None], on_bound: Callable[[list[str]], None]) -> _Call:
        catalog = self._catalog
        with self._lock:
            while self._paused_by:
                self._wait_for_resume()
            variants = {name: catalog.bind(name) for name in adapters or [None]}
            fingerprints = {name: catalog.fingerprint(variant) for name, variant in variants.items()}
            on_bound([fingerprints[name] for name in adapters])
            for variant in variants.values():
                catalog.hold(variant)
        return _Call(variants)

    def _wait_for_resume(self) -> None:
        if self._paused_by == threading.get_ident():
            raise UnavailableError("this thread has paused the engine; call resume first")
        self._lock.wait()

    def _step(self) -> None:
        self._forget_ended()
        self._deliver(self._engine.step())

    def _deliver(self, events: Events) -> None:
        for request_id, event in events:
            self._calls[request_id].inbox.append((request_id, event))

    def _forget_ended(self) -> None:
        while self._ended:
            call = self._ended.popleft()
            for request_id in call.positions:
                self._engine.cancel(request_id)
                self._calls.pop(request_id, None)
            for variant in call.variants.values():
                if self._catalog.release(variant):
                    self.updater.drop_unused()
