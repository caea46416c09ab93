"""Turns on the cores, with threads standing in for workers."""

import os
import select
import types
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

from elinvar.backend.cpu import program, turns
from elinvar.backend.cpu.sharing import SharingBackend
from elinvar.backend.cpu.turns import Turns, open_seats
from tests.support.programs import run_rows
from tests.support.server import wait_until


@pytest.fixture
def seats():
    seats = open_seats(3)
    yield seats
    for descriptor in seats[0].descriptors:
        os.close(descriptor)


@pytest.fixture
def clock(monkeypatch):
    """Time passes only when a test adds to `now`, and no lease runs out."""
    clock = types.SimpleNamespace(now=1.0)
    clock.monotonic = clock.perf_counter = lambda: clock.now
    monkeypatch.setattr(turns, "time", clock)
    monkeypatch.setattr(turns, "_LEASE_SECONDS", 1e6)
    return clock


def test_a_worker_waits_for_its_turn_and_its_clock_stands_still(seats, clock):
    holder, waiter = map(Turns, seats[:2])
    holder.take()
    with ThreadPoolExecutor() as pool:
        taking = pool.submit(waiter.take)
        wait_until(holder._rivals)
        clock.now += 5
        holder.end_step(has_more=True)
        assert not wait([taking], timeout=0.05).done
        # This step ran nothing.
        holder.end_step(has_more=True)
        taking.result(60)
    assert (holder.clock(), waiter.clock()) == (6, 1)


def test_a_bell_wakes_only_its_worker_and_never_holds_up_the_one_who_rings(seats):
    bells = seats[0].bells
    for _ in range(100_000):  # More than a pipe holds.
        bells[1].ring()
    assert select.select([bell.reader for bell in bells], [], [], 0)[0] == [bells[1].reader]


def test_a_holder_that_falls_silent_loses_its_turn(seats):
    silent, other = map(Turns, seats[:2])
    silent.take()
    other.take()
    assert not other._rivals()


def test_workers_get_equal_time_whatever_their_operations_cost_and_however_long_one_ran_alone(seats, clock):
    first, *others = workers = [Turns(seat) for seat in seats]
    first.take()
    clock.now += 3600
    first.take()
    end = clock.now + 3

    def work(worker, seconds):
        operations = 0
        worker.take()
        while clock.now < end:
            clock.now += seconds
            operations += 1
            worker.take()
        worker.leave()
        return operations * seconds

    with ThreadPoolExecutor(2) as pool:
        later = pool.map(work, others, [0.007, 0.05])
        wait_until(lambda: len(first._rivals()) == 2)
        used = [work(first, 0.001), *later]
    assert used == pytest.approx([1] * len(workers), abs=0.07)


def test_a_step_that_stops_after_every_operation_keeps_its_bits(seats, monkeypatch):
    rows = np.random.default_rng(0).standard_normal((40, 64))

    def operations(ops, x, backend):
        for _ in range(5):
            x = ops.soft_cap(x, 1.5)
        return x

    monkeypatch.setattr(program, "SLICE_SECONDS", 0)
    backend = SharingBackend(2, seat=seats[0])
    takes = []
    monkeypatch.setattr(backend.turns, "take", lambda: takes.append(None))
    sliced = run_rows(rows, operations, backend=backend).logits()
    assert len(takes) >= 7
    assert sliced.tobytes() == run_rows(rows, operations).logits().tobytes()
