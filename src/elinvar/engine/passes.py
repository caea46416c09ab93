"""Runs a step's forward pass: in one call, or on a device that works while the engine does.

Such a device is given the next pass before this one's tokens have come back, and reads them itself:

    device   [ pass 1 ][ sample 1 ][ pass 2 ................................. ][ sample 2 ][ pass 3 ...
    engine   ...wait...............| accept 1, wants 2, schedule 3 | ...wait...............| accept 2 ...

A pass that runs ahead writes only where nothing reads yet, as a draft does. So if its sequence ends or
is cancelled meanwhile, the row is simply not used.

Most such steps repeat the one before, a position later. They use its batch and its sample requests again.
"""

from collections.abc import Callable
from itertools import chain
from typing import NamedTuple, Protocol, TypeAlias

from elinvar.backend.base import AsyncProgram, Program, SampleRequest, SampleResult
from elinvar.engine.scheduling.batch import Batch, Readouts
from elinvar.engine.scheduling.scheduler import Scheduler

Clock: TypeAlias = Callable[[], float]


class Outcome(NamedTuple):
    faults: list[int]
    results: list[SampleResult]
    seconds: float
    """The model's time."""


class Passes(Protocol):
    def start(self, batch: Batch, clock: Clock) -> None:
        """Begins what needs no sample requests."""

    def finish(self, batch: Batch, readouts: Readouts, clock: Clock) -> Outcome:
        """The batch's logits stay, unless `readouts` are all that any of its chunks can want."""


class PlainPasses:
    def __init__(self, program: Program) -> None:
        self._program = program

    def start(self, batch: Batch, clock: Clock) -> None:
        """Nothing would run meanwhile."""

    def finish(self, batch: Batch, readouts: Readouts, clock: Clock) -> Outcome:
        started = clock()
        for copy in batch.copies:
            self._program.copy_block(*copy)
        faults, results = self._program.step(batch.spans, flatten(readouts))
        return Outcome(faults, results, clock() - started)


class OverlappedPasses:
    def __init__(self, program: AsyncProgram, scheduler: Scheduler) -> None:
        self._program = program
        self._scheduler = scheduler
        self._started = 0.0
        """When the device began the last pass that was launched."""

    def start(self, batch: Batch, clock: Clock) -> None:
        if not batch.is_launched:
            self._started = clock()
        for copy in batch.copies:
            self._program.copy_block(*copy)
        if not batch.is_launched:
            self._program.launch(batch.spans)

    def finish(self, batch: Batch, readouts: Readouts, clock: Clock) -> Outcome:
        if batch.readouts:
            faults, results = self._program.collect_again(self._scheduler.schedule_ahead(batch))
        else:
            requests = flatten(readouts)
            is_one_each = len(requests) == len(readouts) == len(batch.chunks) and all(readouts.values())
            ahead = self._scheduler.schedule_ahead(batch) if is_one_each else None
            faults, results = self._program.collect(requests, ahead)
            if batch.repeats:
                batch.readouts = readouts
        started = self._started
        self._started = clock()
        return Outcome(faults, results, self._started - started)


def flatten(readouts: Readouts) -> list[SampleRequest]:
    return list(chain.from_iterable(readouts.values()))
