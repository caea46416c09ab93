"""Decides which models are in memory, where they do not all fit."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol

# A model that waits lets busy ones take new requests for this long, or for twice the time that it takes
# to load. With less, two busy models would spend most of their time loading.
_PATIENCE_SECONDS = 2.0
_PATIENCE_LOADS = 2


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
        self._waiting_since: dict[Resident, float] = {}
        """The models that are wanted and not resident, the earliest first."""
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
        waiting = [model for model in self._models if model.is_wanted and not model.is_resident]
        waiting.sort(key=lambda model: self._waiting_since.get(model, now))
        self._waiting_since = {model: self._waiting_since.get(model, now) for model in waiting}
        residents = [model for model in self._models if model.is_resident]
        free = self._budget - _size(residents)
        # Those that are being drained stay the choice, so that the wait ends.
        candidates = sorted(
            residents, key=lambda model: (model.is_busy, model not in self._draining, model.last_used)
        )
        draining: set[Resident] = set()
        deadlines = []
        for model in waiting:
            victims = _victims(candidates, model.memory_bytes - free)
            if victims is None:
                continue
            candidates = [other for other in candidates if other not in victims]
            left = free + _size(victims) - model.memory_bytes
            if not any(victim.is_busy for victim in victims):
                self._replace(victims, model)
                self._update()
                return
            # Later models may have only what this one will not need.
            free = min(free, left)
            if (deadline := self._end_of_patience(model)) <= now:
                draining.update(victims)
            else:
                deadlines.append(deadline)
        self._draining = draining
        for model in residents:
            model.hold(model in draining)
        if deadlines:
            self._timer = asyncio.get_running_loop().call_later(min(deadlines) - now, self._update)

    def _replace(self, victims: list[Resident], model: Resident) -> None:
        for victim in victims:
            victim.evict()
        self._draining.difference_update(victims)
        model.reload(self._wait_for_room)

    async def _wait_for_room(self) -> None:
        for model in self._models:
            if not model.is_resident:
                await model.wait_closed()

    def _end_of_patience(self, model: Resident) -> float:
        patience = max(_PATIENCE_SECONDS, _PATIENCE_LOADS * model.load_seconds)
        return self._waiting_since[model] + patience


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
