"""Lets the workers of several models take turns on all the cores, fairly by the time that each has used.

They share a table, in which each writes only its own row. A turn is a lease and not a lock: a worker that
dies, hangs or is stopped ceases to renew it, and the others go on. No answer depends on the turns, so a
rare race, in which two workers run at once until their next check, costs only time.
"""

import mmap
import os
import select
import time
from contextlib import suppress
from typing import NamedTuple

from elinvar import system

SLICE_SECONDS = 0.002
"""A step checks this often whether its turn is over, so a short query waits about this long."""

# A worker gives way once it has used this much more than one that waits, so a turn lasts twice as long.
# Shorter turns lose more to refilling the processor's caches.
_LEAD_SECONDS = 0.02
# A row that is not renewed counts for this long. It also bounds the wait for one long operation.
_LEASE_SECONDS = 0.1
_RENEWAL_SECONDS = _LEASE_SECONDS / 4

# The table has a column of doubles for each of `Turns._expiries`, `_used` and `_running`.
_COLUMNS = 3
_ROW_BYTES = 8 * _COLUMNS
# One read empties a pipe, however often it has been rung.
_PIPE_BYTES = 64 << 10


class Bell(NamedTuple):
    """A pipe that wakes a worker. Ringing never blocks, even if that worker has long been gone."""

    reader: int
    writer: int

    @classmethod
    def open(cls) -> "Bell":
        bell = cls(*os.pipe())
        os.set_blocking(bell.writer, False)
        return bell

    def ring(self) -> None:
        with suppress(BlockingIOError):
            os.write(self.writer, b".")


class Seat(NamedTuple):
    """A worker's row, and the descriptors that it inherits."""

    row: int
    table: int
    bells: tuple[Bell, ...]
    """One for each row."""

    @property
    def descriptors(self) -> list[int]:
        return [self.table, *(end for bell in self.bells for end in bell)]


def open_seats(count: int) -> list[Seat]:
    """The seats of a new table. They have the same descriptors, which the caller closes."""
    table = system.open_shared_memory()
    os.ftruncate(table, count * _ROW_BYTES)
    bells = tuple(Bell.open() for _ in range(count))
    return [Seat(row, table, bells) for row in range(count)]


class Turns:
    """One worker's part in the turns."""

    def __init__(self, seat: Seat) -> None:
        count = len(seat.bells)
        cells = memoryview(mmap.mmap(seat.table, count * _ROW_BYTES)).cast("d")
        self._expiries = cells[:count]
        """Until when each row wants the cores, by `time.monotonic`."""
        self._used = cells[count : 2 * count]
        self._running = cells[2 * count :]
        self._row = seat.row
        self._others = [row for row in range(count) if row != seat.row]
        self._bells = seat.bells
        self._bell = select.poll()
        self._bell.register(seat.bells[seat.row].reader, select.POLLIN)
        self._counted_until: float | None = None
        """None unless it has the turn."""
        self._waited = 0.0
        self._has_run = False
        """In the engine's present step."""

    def clock(self) -> float:
        """A clock that stands still while this worker waits for a turn."""
        return time.perf_counter() - self._waited

    def take(self) -> None:
        """Returns once it is this worker's turn. One that has the turn calls this again and again."""
        self._has_run = True
        if self._counted_until is None:
            self._limit_credit(_LEAD_SECONDS)
        else:
            self._count_time()
            if not self._must_give_way(_LEAD_SECONDS):
                self._renew(is_running=True)
                return
            self._renew(is_running=False)
            self._hand_over()
        self._wait()
        self._renew(is_running=True)
        self._counted_until = time.monotonic()

    def end_step(self, has_more: bool) -> None:
        """Keeps the turn for the next step, unless this one only waited, as for a grammar or the disk."""
        if not (has_more and self._has_run):
            self.leave()
        self._has_run = False

    def leave(self) -> None:
        """Gives up the turn, if it has it, since there is nothing to run."""
        if self._counted_until is None:
            return
        self._count_time()
        self._counted_until = None
        self._expiries[self._row] = 0.0
        self._hand_over()

    def _wait(self) -> None:
        started = time.perf_counter()
        self._renew(is_running=False)
        while self._must_give_way(lead=0):
            if self._bell.poll(1000 * _RENEWAL_SECONDS):
                os.read(self._bells[self._row].reader, _PIPE_BYTES)
            self._renew(is_running=False)
        self._waited += time.perf_counter() - started

    def _must_give_way(self, lead: float) -> bool:
        """Whether another worker is running, or waits and has used less by more than `lead`."""
        own = (self._used[self._row] - lead, self._row)
        return any(self._running[row] or (self._used[row], row) < own for row in self._rivals())

    def _rivals(self) -> list[int]:
        now = time.monotonic()
        return [row for row in self._others if self._expiries[row] > now]

    def _hand_over(self) -> None:
        """The idle threads spin on for a millisecond: putting them to sleep at once was measured slower."""
        if rivals := self._rivals():
            self._bells[min(rivals, key=self._used.__getitem__)].ring()

    def _renew(self, is_running: bool) -> None:
        self._running[self._row] = float(is_running)
        self._expiries[self._row] = time.monotonic() + _LEASE_SECONDS

    def _count_time(self) -> None:
        assert self._counted_until is not None
        now = time.monotonic()
        self._used[self._row] += now - self._counted_until
        self._counted_until = now
        self._limit_credit(_LEASE_SECONDS)

    def _limit_credit(self, seconds: float) -> None:
        """Time in which a worker was idle or stopped earns it no more than this."""
        self._used[self._row] = max(self._used[self._row], max(self._used) - seconds)
