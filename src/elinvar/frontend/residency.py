"""Decides which models are in memory, where they do not all fit."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol

# A model that waits lets busy ones take new requests for this long, or for twice the time that it takes
# to load. With less, two busy models would spend most of their time loading.
_PATIENCE_SECONDS = 2.0
_PATIENCE_LOADS = 2
# A client that sends one request after another keeps its model busy.
_LINGER_SECONDS = 0.25


class Resident(Protocol):
    """A model that can leave memory and come back."""

    is_resident: bool
    last_used: float

    @property
    def memory_bytes(self) -> int: ...

    @property
    def load_seconds(self) -> float: ...

    @property
    def is_busy(self) -> bool:
        """Whether it has requests other than those that are held."""

    @property
    def is_wanted(self) -> bool:
        """Whether it has requests that are held."""

    def hold(self, is_held: bool) -> None:
        """Has a resident model's new requests wait, or go on."""

    def evict(self) -> None: ...

    def reload(self, wait_for_room: Callable[[], Awaitable[None]]) -> None:
        """Makes it resident, and lets its held requests go on."""

    async def wait_closed(self) -> None:
        """Waits until it has given back the memory that it left."""


class Residency:
    """Loads the models that are wanted, first come first served, in place of the least recently used.

    Only an idle model leaves. If that is not enough, busy ones are drained: their new requests are held
    until they have left and come back.
    """

    def __init__(self, budget: int, models: Sequence[Resident]) -> None:
        self._budget = budget
        self._models = models
        self._deadlines: dict[Resident, float] = {}
        """The models that are wanted and not resident, the earliest first, and when their patience ends."""
        self._last_load_ends = 0.0
        self._draining: set[Resident] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._has_changes = False

    def on_change(self) -> None:
        """A model may have become wanted, unwanted or idle. Many changes at once cost one update."""
        if not self._has_changes:
            self._has_changes = True
            asyncio.get_running_loop().call_soon(self._update)

    def _update(self) -> None:
        self._has_changes = False
        if self._timer:
            self._timer.cancel()
        now = time.monotonic()
        self._update_queue(now)
        residents = [model for model in self._models if model.is_resident]
        free = self._budget - _size(residents)
        # Those that are being drained stay the choice, so that the wait ends.
        candidates = sorted(
            residents, key=lambda model: (model.is_busy, model not in self._draining, model.last_used)
        )
        draining: set[Resident] = set()
        next_update = math.inf
        for model, deadline in self._deadlines.items():
            victims = _victims(candidates, model.memory_bytes - free)
            if victims is None:
                continue
            idle_at = max(map(_idle_at, victims), default=now)
            if min(idle_at, deadline) > now:
                next_update = min(next_update, idle_at, deadline)
            elif any(victim.is_busy for victim in victims):
                draining.update(victims)
            else:
                self._replace(victims, model, now)
                self._update()
                return
            # Later models may have only what this one will not need.
            candidates = [other for other in candidates if other not in victims]
            free = min(free, free + _size(victims) - model.memory_bytes)
        self._draining = draining
        for model in residents:
            model.hold(model in draining)
        if next_update < math.inf:
            self._timer = asyncio.get_running_loop().call_later(next_update - now, self._update)

    def _update_queue(self, now: float) -> None:
        for model in self._models:
            if model.is_resident or not model.is_wanted:
                self._deadlines.pop(model, None)
            elif model not in self._deadlines:
                self._deadlines[model] = max(now, self._last_load_ends) + _patience(model)

    def _replace(self, victims: list[Resident], model: Resident, now: float) -> None:
        for victim in victims:
            victim.evict()
        self._draining.difference_update(victims)
        model.reload(self._wait_for_room)
        # Those behind it give it time to serve, once it has loaded.
        self._last_load_ends = now + model.load_seconds
        queue = list(self._deadlines)
        for later in queue[queue.index(model) + 1 :]:
            self._deadlines[later] = self._last_load_ends + _patience(later)

    async def _wait_for_room(self) -> None:
        for model in self._models:
            if not model.is_resident:
                await model.wait_closed()


def _patience(model: Resident) -> float:
    return max(_PATIENCE_SECONDS, _PATIENCE_LOADS * model.load_seconds)


def _idle_at(model: Resident) -> float:
    return math.inf if model.is_busy else model.last_used + _LINGER_SECONDS


def _victims(candidates: list[Resident], needed: int) -> list[Resident] | None:
    """The first candidates that free so many bytes, without any that the others make needless."""
    if _size(candidates) < needed:
        return None
    victims = list(candidates)
    for candidate in reversed(candidates):
        if _size(victims) - candidate.memory_bytes >= needed:
            victims.remove(candidate)
    return victims


def _size(models: list[Resident]) -> int:
    return sum(model.memory_bytes for model in models)
