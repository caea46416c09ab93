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
    requests: list[Request] | PoolingBatch
    variants: list[Variant]
    """One for each request, or one for all."""
    positions: dict[int, int] = field(default_factory=dict)
    """By the ids of the requests that the engine has been given."""
    gatherers: dict[int, ScoreGatherer] = field(default_factory=dict)
    inbox: deque[tuple[int, Event]] = field(default_factory=deque)
    unfinished: int = 0
    """Samples of those requests whose last event has not come."""

    @property
    def has_more(self) -> bool:
        return len(self.positions) < len(self.requests)


class LocalClient:
    def __init__(self, found: FoundModel, built: Built) -> None:
        self._engine = built.engine
        self._window = 2 * found.options.max_num_seqs
        """A short queue keeps scheduling cheap, however many prompts there are."""
        self._ids = itertools.count()
        self._calls: dict[int, _Call] = {}
        """By request id."""
        self._open: set[_Call] = set()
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
        call = self._begin(requests, adapters, on_bound)
        try:
            while True:
                with self._lock:
                    if not (call.inbox or call.unfinished or call.has_more):
                        break
                    if not self._paused_by:
                        self._add(call)
                        if not call.inbox:
                            self._step()
                    elif not call.inbox:
                        self._wait_for_resume()
                while call.inbox:
                    request_id, event = call.inbox.popleft()
                    if shown := call.gatherers[request_id].take(event):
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
            for call in list(self._open) if mode != "keep" else ():
                while call.unfinished or call.has_more:
                    self._add(call)
                    if mode == "abort":
                        self._cancel(call)
                    if call.unfinished:
                        self._step()
            self._lock.notify_all()

    def resume(self) -> None:
        with self._lock:
            self._paused_by = None
            self._lock.notify_all()

    def reset_prefix_cache(self) -> None:
        with self._lock:
            self._forget_ended()
            self._engine.discard_prefixes()

    def _begin(
        self,
        requests: list[Request] | PoolingBatch,
        adapters: Sequence[str | None],
        on_bound: Callable[[list[str]], None],
    ) -> _Call:
        catalog = self._catalog
        with self._lock:
            while self._paused_by:
                self._wait_for_resume()
            call = _Call(requests, [catalog.bind(name) for name in adapters or [None]])
            fingerprints = {variant: catalog.fingerprint(variant) for variant in set(call.variants)}
            on_bound([fingerprints[variant] for variant in call.variants[: len(adapters)]])
            for variant in fingerprints:
                catalog.hold(variant)
            self._open.add(call)
        return call

    def _wait_for_resume(self) -> None:
        if self._paused_by == threading.get_ident():
            raise UnavailableError("this thread has paused the engine; call resume first")
        self._lock.wait()

    def _step(self) -> None:
        self._forget_ended()
        if self._engine.busy:
            self._deliver(self._engine.step())

    def _cancel(self, call: _Call) -> None:
        for request_id in [each for each in call.positions if each in self._engine]:
            self._deliver(self._engine.cancel(request_id))

    def _add(self, call: _Call) -> None:
        while call.has_more and call.unfinished < self._window:
            position = len(call.positions)
            request = call.requests[position]
            request_id = next(self._ids)
            call.positions[request_id] = position
            call.gatherers[request_id] = ScoreGatherer(request)
            call.unfinished += request.params.n
            self._calls[request_id] = call
            weights, adapter = call.variants[position % len(call.variants)]
            variant = Variant(local_key(weights, self.updater.first_weights), adapter)
            self._engine.add(request_id, request, id(call), variant=variant)

    def _deliver(self, events: Events) -> None:
        for request_id, event in events:
            call = self._calls[request_id]
            call.inbox.append((request_id, event))
            if event.finish_reason:
                call.unfinished -= 1

    def _forget_ended(self) -> None:
        while self._ended:
            call = self._ended.popleft()
            for request_id in call.positions:
                self._engine.cancel(request_id)
                self._calls.pop(request_id, None)
            call.unfinished = 0
            call.requests = []
            self._open.remove(call)
            for variant in set(call.variants):
                if self._catalog.release(variant):
                    self.updater.drop_unused()
