"""The weights and adapters that one worker has, and the calls that change them."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Collection, Iterable

from elinvar.backend.base import Variant
from elinvar.errors import SetupError, UnavailableError
from elinvar.frontend.updates.catalog import Item, WeightSet, key_of, local_key
from elinvar.model.adapter import Adapter
from elinvar.request.events import EngineInfo
from elinvar.request.fingerprint import differences
from elinvar.worker import messages
from elinvar.worker.launcher import MAX_UNREAD_BYTES
from elinvar.worker.messages import Action, Control, Done

_CONGESTION_SECONDS = 0.001


class Holdings:
    """It ends with its worker."""

    def __init__(
        self, first_weights: str, send: Callable[[Control], None], is_congested: Callable[[], bool]
    ) -> None:
        self.keys = {first_weights}
        self.is_paused = False
        self._first_weights = first_weights
        self._adapters: set[str] = set()
        self._send = send
        self._is_congested = is_congested
        self._ids = itertools.count()
        self._calls: dict[int, asyncio.Future[Done | None]] = {}
        self._is_lost = False

    @property
    def is_owed_a_reply(self) -> bool:
        return bool(self._calls)

    def local(self, variant: Variant) -> Variant:
        return Variant(local_key(variant.weights, self._first_weights), variant.adapter)

    async def add(self, item: Item) -> None:
        """Raises `SetupError` if the worker refuses, and `UnavailableError` if it is lost."""
        try:
            if isinstance(item, WeightSet):
                _check_or_set_info(item, await self.call(messages.AddWeights(item.key, item.source)))
            else:
                for piece in item.pieces(MAX_UNREAD_BYTES):
                    self._post(messages.AddAdapter(piece, is_last=False))
                    await self._wait_for_room()
                await self.call(messages.AddAdapter(Adapter(item.digest, {}), is_last=True))
                self._adapters.add(item.digest)
        except BaseException:
            self._post(_drop(key_of(item), is_adapter=not isinstance(item, WeightSet), was_used=False))
            raise
        self.keys.add(key_of(item))

    def keep_only(self, keys: Collection[str]) -> None:
        for key in self.keys.difference(keys):
            local = local_key(key, self._first_weights)
            self._post(_drop(local, is_adapter=key in self._adapters, was_used=True))
            self.keys.remove(key)
            self._adapters.discard(key)

    def pause(self) -> Awaitable[object]:
        """Is sent at once, to keep its order with `resume`. The result comes once the step has ended."""
        self.is_paused = True
        self._post(messages.SetPaused(True))
        return self.call(messages.Ping())

    def resume(self) -> None:
        if self.is_paused:
            self.is_paused = False
            self._post(messages.SetPaused(False))

    async def call(self, action: Action) -> EngineInfo | None:
        call_id = next(self._ids)
        reply = self._calls[call_id] = asyncio.get_running_loop().create_future()
        try:
            self._post(action, call_id)
            done: Done | None = None if self._is_lost else await reply
        finally:
            del self._calls[call_id]
        if not done:
            raise UnavailableError("the worker was lost meanwhile, so nothing has changed")
        if done.refusal:
            raise SetupError(done.refusal)
        return done.info

    def on_done(self, done: Done) -> None:
        if (reply := self._calls.get(done.call_id)) and not reply.done():
            reply.set_result(done)

    def on_lost(self) -> None:
        self._is_lost = True
        for reply in self._calls.values():
            if not reply.done():
                reply.set_result(None)

    def _post(self, action: Action, call_id: int | None = None) -> None:
        if not self._is_lost:
            self._send(Control(action, call_id))

    async def _wait_for_room(self) -> None:
        await asyncio.sleep(0)
        while not self._is_lost and self._is_congested():
            await asyncio.sleep(_CONGESTION_SECONDS)


async def on_survivors(calls: Iterable[Awaitable[object]]) -> None:
    """Awaits calls to workers, of which one that is lost has no more need."""
    for result in await asyncio.gather(*calls, return_exceptions=True):
        if isinstance(result, BaseException) and not isinstance(result, UnavailableError):
            raise result


def _drop(key: str, is_adapter: bool, was_used: bool) -> Action:
    return messages.DropAdapter(key) if is_adapter else messages.DropWeights(key, was_used)


def _check_or_set_info(weights: WeightSet, info: EngineInfo | None) -> None:
    """The first worker to load them describes them, and every other must agree."""
    assert info
    if not hasattr(weights, "info"):
        weights.info = info
    elif info.fingerprint != weights.info.fingerprint:
        differing = ", ".join(differences(weights.info.fingerprint, info.fingerprint))
        raise SetupError(f"the files of {weights.source.model} have changed ({differing})")
