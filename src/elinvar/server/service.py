"""What a protocol is given for one model: its engine, behind the sandbox and the server's limits."""

import asyncio
import copy
import time
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ParamSpec, TypeVar
from weakref import WeakSet

from elinvar.errors import UnavailableError
from elinvar.frontend.client import EngineClient
from elinvar.frontend.pauser import Pauser
from elinvar.frontend.subscription import Subscription
from elinvar.frontend.updater import Updater
from elinvar.request.pooling import Task
from elinvar.request.request import Request
from elinvar.server.admission import QUEUE_IS_FULL, Admission
from elinvar.server.errors import ApiError
from elinvar.server.generation import Generation
from elinvar.server.limits import Limits
from elinvar.server.metrics import Metrics
from elinvar.server.options import ServerOptions
from elinvar.server.preparation.left_out import log_omissions
from elinvar.server.preparation.preparer import Preparer, Reader
from elinvar.server.preparation.served_model import ServedModel, call_reader
from elinvar.server.serializing import chunks, sliced
from elinvar.server.store import ResponseStore, StoredItemsWanted, StoreKey

_P = ParamSpec("_P")
_T = TypeVar("_T")


@dataclass(eq=False)
class Service:
    """The name, the engine and its queue are this model's own. The rest is shared by all models."""

    name: str
    engine: EngineClient
    options: ServerOptions
    limits: Limits
    admission: Admission
    preparer: Preparer
    store: ResponseStore
    metrics: Metrics
    updater: Updater
    pauser: Pauser
    adapter: str | None = field(init=False, default=None)
    """The name of the adapter that this is the service of."""
    started: int = field(init=False, default_factory=lambda: int(time.time()))
    _generations: WeakSet[Generation] = field(init=False, default_factory=WeakSet)

    @cached_property
    def model(self) -> ServedModel:
        """Exists once the server has started."""
        engine = self.engine
        return ServedModel(
            name=self.name,
            options=self.options,
            limits=self.limits,
            capacity=engine.options.max_num_seqs * engine.options.replicas + self.limits.max_queued_requests,
            input_processor=engine.input_processor,
        )

    def for_adapter(self, adapter: str) -> "Service":
        """The same service, whose replies have the adapter's name. `name` stays that of its model."""
        other = copy.copy(self)
        other.adapter = adapter
        other.model = replace(self.model, name=adapter)
        return other

    @property
    def fingerprint(self) -> str:
        """Of a request that is submitted before the next `await`."""
        self._check_adapter()
        return self.engine.fingerprint(self.adapter)

    @property
    def task(self) -> Task:
        return self.model.info.task

    @property
    def healthy(self) -> bool:
        return self.engine.healthy and not self.admission.draining

    @property
    def is_generating(self) -> bool:
        """Whether any request is still being computed, or passed on to its client."""
        return bool(self.engine.unfinished) or any(each.is_being_read for each in self._generations)

    async def read(
        self, reader: Reader[_P, _T], data: bytes | bytearray, /, *arguments: _P.args, **named: _P.kwargs
    ) -> _T:
        """What the reader makes of a body, in the sandbox. The caller bounds how many are read at once."""
        return await self.preparer.run((self.name, self.model.name), reader, data, *arguments, **named)

    async def inspect(
        self, reader: Reader[_P, _T], data: bytes | bytearray, /, *arguments: _P.args, **named: _P.kwargs
    ) -> _T:
        """Like `read`, if there is room. The body may be any model's, so it takes no place in this queue."""
        with self.admission.inspecting(len(data)):
            return await self.read(reader, data, *arguments, **named)

    async def prepare(
        self, reader: Reader[_P, _T], data: bytes | bytearray, /, *arguments: _P.args, **named: _P.kwargs
    ) -> _T:
        """Like `read`, if this model's queue has room. The reader may ask for stored items."""
        call = (reader, arguments, named)
        stored_sizes = None
        while True:
            room = self.model.capacity - self.engine.unfinished
            try:
                with self.admission.preparing(self.name, len(data), room):
                    result, omissions, has_requests = await self.read(call_reader, data, call, stored_sizes)
                    if has_requests:
                        await self.pauser.wait_until_resumed()
            except StoredItemsWanted as wanted:
                data, stored_sizes = await self._with_stored(data, wanted)
            else:
                log_omissions(omissions)
                return result

    async def _with_stored(
        self, data: bytes | bytearray, wanted: StoredItemsWanted
    ) -> tuple[bytearray, dict[StoreKey, int]]:
        """Appends stored items to a body, so that they count towards all of its limits."""
        stored = self.store.items(wanted.keys)
        sizes = {key: len(items) for key, items in stored.items()}
        size = len(data) + sum(sizes.values())
        if size > self.limits.max_body_bytes:
            most = self.limits.max_body_bytes
            raise ApiError(
                413, f"the body and the stored items that it names are over {most} bytes (--max-body-bytes)"
            )
        with self.admission.answering(), self.admission.holding() as hold:
            hold(size)
            pieces = (piece for part in (data, *stored.values()) for piece in sliced(part))
            return await joined(pieces), sizes

    def submit(self, requests: list[Request], protocol: str, request_id: str, streamed: bool) -> Generation:
        """Queues the requests together. `protocol` and `request_id` label their metrics and log line."""
        if self.admission.draining:
            raise UnavailableError("the server is shutting down")
        sequences = sum(request.sequences for request in requests)
        self.model.check_batch("n", 1, sequences)
        if self.engine.unfinished + sequences > self.model.capacity:
            raise ApiError(429, QUEUE_IS_FULL)
        subscription = self.subscribe(requests, streamed)
        watcher = self.metrics.monitors[self.name].watch(subscription, protocol, request_id, streamed)
        generation = Generation(subscription, self.limits, watcher)
        self._generations.add(generation)
        return generation

    def subscribe(self, requests: list[Request], streamed: bool) -> Subscription:
        """Like `submit`, without the server's limits and metrics."""
        self._check_adapter()
        return self.engine.submit(requests, streamed, [self.adapter] * len(requests))

    def _check_adapter(self) -> None:
        if self.adapter and self.adapter not in self.engine.catalog.names:
            raise ApiError(404, f"model {self.adapter!r} has been unloaded", "model")


async def joined(pieces: Iterable[bytes]) -> bytearray:
    """Joins any amount of bytes, with turns for other tasks in between."""
    whole = bytearray()
    for chunk in chunks(pieces):
        whole += chunk
        await asyncio.sleep(0)
    return whole
