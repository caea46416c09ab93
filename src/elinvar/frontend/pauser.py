"""Pauses an engine whose workers are other processes."""

import asyncio
from typing import Literal, TypeAlias, cast, get_args

from elinvar.errors import RequestError
from elinvar.frontend.client import EngineClient
from elinvar.frontend.updates.holdings import on_survivors

PauseMode: TypeAlias = Literal["keep", "wait", "abort"]
"""Running requests stand still until the pause ends, or they finish first, or they are cancelled."""


def check_mode(mode: object) -> PauseMode:
    if mode not in get_args(PauseMode):
        raise RequestError("mode", "must be keep, wait or abort")
    return cast(PauseMode, mode)


class Pauser:
    def __init__(self, client: EngineClient) -> None:
        self._client = client
        self._resumed = asyncio.Event()
        self._resumed.set()
        self._may_freeze = asyncio.Event()
        """Wakes the pauses that wait for requests to end."""
        self._draining = 0
        client.on_drained = self._may_freeze.set

    @property
    def is_paused(self) -> bool:
        return not self._resumed.is_set()

    async def pause(self, mode: PauseMode) -> None:
        """Returns once the workers stand still, or at an earlier `resume`."""
        check_mode(mode)
        client = self._client
        self._resumed.clear()
        if mode == "abort":
            client.cancel_all()
        # Freezing would strand an earlier pause that waits, so this one waits with it.
        if mode != "keep" or self._draining:
            await self._drain()
        if self.is_paused:
            client.set_frozen(True)
            await on_survivors([replica.holdings.pause() for replica in client.ready_replicas])

    def resume(self) -> None:
        self._resumed.set()
        self._may_freeze.set()
        self._thaw()

    async def wait_until_resumed(self) -> None:
        """Comes before `submit`, so that a request that arrives during a pause gets the weights after it."""
        while self.is_paused:
            await self._resumed.wait()

    async def _drain(self) -> None:
        self._thaw()
        self._draining += 1
        try:
            while self._client.unfinished and self.is_paused:
                self._may_freeze.clear()
                await self._may_freeze.wait()
        finally:
            self._draining -= 1

    def _thaw(self) -> None:
        for replica in self._client.ready_replicas:
            replica.holdings.resume()
        self._client.set_frozen(False)
