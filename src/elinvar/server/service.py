"""What every protocol is given: the engine, behind the sandbox, the server's limits and its monitor."""

import asyncio
import hmac
import time
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar
from weakref import WeakSet

from elinvar.errors import UnavailableError
from elinvar.frontend.client import EngineClient
from elinvar.request.request import Request
from elinvar.server.admission import QUEUE_IS_FULL, Admission
from elinvar.server.errors import ApiError
from elinvar.server.generation import Generation
from elinvar.server.limits import Limits
from elinvar.server.monitor import Monitor
from elinvar.server.options import ServerOptions
from elinvar.server.preparation.left_out import log_omissions
from elinvar.server.preparation.preparer import Preparer, Reader
from elinvar.server.preparation.served_model import ServedModel, call_reader
from elinvar.server.serializing import chunks, sliced
from elinvar.server.store import ResponseStore, StoredItemsWanted, StoreKey

_P = ParamSpec("_P")
_T = TypeVar("_T")


class Service:
    model: ServedModel
    """Exists once `start` has returned."""

    def __init__(
        self, engine: EngineClient, options: ServerOptions, limits: Limits, warm_up: Callable[[], None]
    ) -> None:
        """`warm_up` is the `Preparer`'s."""
        self.engine = engine
        self.options = options
        self.limits = limits
        self.monitor = Monitor(engine, options)
        self.admission = Admission(limits)
        self.preparer = Preparer(limits, warm_up)
        self.store = ResponseStore(limits.max_stored_mb * 10**6)
        self.started = int(time.time())
        self.draining = False
        self._generations: WeakSet[Generation] = WeakSet()

    async def start(self) -> None:
        """Starts the engine and the sandbox. Whether or not that succeeds, `close` must follow."""
        engine = self.engine
        await asyncio.gather(engine.start(), self.preparer.launch())
        self.model = ServedModel(
            name=self.options.served_model_name or engine.model,
            options=self.options,
            limits=self.limits,
            capacity=engine.options.max_num_seqs * len(engine.replicas) + self.limits.max_queued_requests,
            input_processor=engine.input_processor,
        )
        await self.preparer.load(self.model)

    def close(self) -> None:
        """Ends every open request with an error."""
        self.engine.close()
        self.preparer.close()

    @property
    def healthy(self) -> bool:
        return self.engine.healthy and not self.draining

    @property
    def is_answering(self) -> bool:
        """Whether any request is still being prepared, computed, or passed on to its client."""
        if self.engine.unfinished or self.admission.in_progress:
            return True
        return any(each.is_being_read for each in self._generations)

    def authorize(self, headers: Iterable[tuple[str, Any]]) -> None:
        """Takes the key as a bearer token or as x-api-key, from HTTP headers or gRPC metadata."""
        if self.options.api_key is None:
            return
        expected = self.options.api_key.encode()
        for name, value in headers:
            if hmac.compare_digest(_key_in(name, str(value)).encode("latin-1", "replace"), expected):
                return
        raise ApiError(401, "this server needs its API key, as a bearer token or in x-api-key")

    async def prepare(
        self, reader: Reader[_P, _T], data: bytes | bytearray, /, *arguments: _P.args, **named: _P.kwargs
    ) -> _T:
        """What the reader makes of a body, in the sandbox, if there is room for it."""
        call = (reader, arguments, named)
        stored_sizes = None
        while True:
            try:
                with self.admission.preparing(len(data), room=self.model.capacity - self.engine.unfinished):
                    result, omissions = await self.preparer.run(call_reader, data, call, stored_sizes)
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
        if self.draining:
            raise UnavailableError("the server is shutting down")
        sequences = sum(request.sequences for request in requests)
        self.model.check_batch("n", 1, sequences)
        if self.engine.unfinished + sequences > self.model.capacity:
            raise ApiError(429, QUEUE_IS_FULL)
        subscription = self.engine.submit(requests, streamed)
        watcher = self.monitor.watch(subscription, protocol, request_id, streamed)
        generation = Generation(subscription, self.limits, watcher)
        self._generations.add(generation)
        return generation


async def joined(pieces: Iterable[bytes]) -> bytearray:
    """Joins any amount of bytes, with turns for other tasks in between."""
    whole = bytearray()
    for chunk in chunks(pieces):
        whole += chunk
        await asyncio.sleep(0)
    return whole


def _key_in(header: str, value: str) -> str:
    """The API key that a header carries, or ""."""
    if header == "x-api-key":
        return value
    scheme, _, token = value.partition(" ")
    return token.strip() if header == "authorization" and scheme.lower() == "bearer" else ""
