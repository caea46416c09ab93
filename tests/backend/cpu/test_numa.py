"""Teams of threads, and the places of weights, on made-up topologies."""

import mmap
import os
from collections import Counter
from contextlib import contextmanager

import numpy as np
import psutil
import pytest

from elinvar import LLM, SamplingParams, system
from elinvar.backend.cpu import CpuBackend, _kernels, numa
from elinvar.backend.cpu.memory import Arena

STRIPE = _kernels.STRIPE_BYTES


def nodes_of(*cores):
    starts = np.cumsum([0, *cores]).tolist()
    return [system.Node(frozenset(range(start, start + count)), count) for start, count in zip(starts, cores, strict=False)]


@pytest.mark.parametrize(
    ("cores", "threads", "expected"),
    [
        ([], 8, []),
        ([16], 16, []),
        ([8, 8], 3, []),
        ([8, 8], 16, [8, 8]),
        ([8, 8], 5, [3, 2]),
        ([8, 8], 32, [16, 16]),
        ([24, 8], 8, [6, 2]),
        ([30, 1], 31, [30, 1]),
        ([24] * 8, 192, [24] * 8),
    ],
)
def test_threads_are_spread_as_the_cores_are(cores, threads, expected):
    assert [team.threads for team in numa.plan_teams(threads, nodes_of(*cores))] == expected


@pytest.mark.parametrize("sizes", [[4, 4], [6, 2], [3, 3, 3, 3], [5, 1, 2]])
def test_any_run_of_stripes_is_shared_as_the_threads_are(sizes):
    device = _kernels.Device("scalar", sizes)
    for first in range(12):
        for count in range(1, 40):
            homes = Counter(device.home_of((first + index) * STRIPE) for index in range(count))
            for team, size in enumerate(sizes):
                assert abs(homes[team] - count * size / sum(sizes)) < 2


@pytest.mark.parametrize("sizes", [[], [2, 0], [1000, 25], [2**31 - 1, 2**31 - 1]])
def test_impossible_teams_are_refused(sizes):
    with pytest.raises(ValueError, match="threads must be from 1 to 1024"):
        _kernels.Device("scalar", sizes)


def resident_pages(buffer):
    """By their numbers. The top bit of each one's entry says that it is present."""
    first = buffer.ctypes.data // mmap.PAGESIZE
    last = (buffer.ctypes.data + len(buffer) - 1) // mmap.PAGESIZE
    entries = np.fromfile("/proc/self/pagemap", np.uint64, last + 1 - first, offset=8 * first)
    return set((first + np.flatnonzero(entries >> np.uint64(63))).tolist())


@pytest.mark.skipif(not os.path.exists("/proc/self/pagemap"), reason="asks Linux for its pages")
def test_each_page_is_first_touched_from_its_teams_node(monkeypatch):
    teams = numa.plan_teams(12, nodes_of(6, 2, 4))
    device = _kernels.Device("scalar", [team.threads for team in teams])
    touched_from = {}
    buffers = []

    @contextmanager
    def running_on(cpus):
        before = resident_pages(buffers[-1])
        yield
        touched_from.update(dict.fromkeys(resident_pages(buffers[-1]) - before, cpus))

    def place(buffer):
        buffers.append(buffer)
        touched_from.update({page: teams[device.home_of(page * mmap.PAGESIZE)].cpus for page in shared(buffer)})
        numa.place_stripes(device, teams, buffer)

    def shared(buffer):
        """A huge page may have come with the buffer before, but only in that one's last stripe."""
        pages = resident_pages(buffer)
        assert all(page * mmap.PAGESIZE // STRIPE == buffer.ctypes.data // STRIPE for page in pages)
        return pages

    monkeypatch.setattr(system, "running_on", running_on)
    arena = Arena(place)
    for size in (100, 7 * STRIPE + 5000, 70_000, 5 * STRIPE - 1):
        buffer = arena.take(size)
        pages = {address // mmap.PAGESIZE for address in range(buffer.ctypes.data, buffer.ctypes.data + size, 512)}
        assert all(touched_from[page] == teams[device.home_of(page * mmap.PAGESIZE)].cpus for page in pages)
    assert set(touched_from.values()) == {team.cpus for team in teams}


@pytest.fixture
def two_nodes(monkeypatch):
    """Each is one real processor."""
    cpus = sorted(os.sched_getaffinity(0))[:2] if hasattr(os, "sched_getaffinity") else []
    if len(cpus) < 2:
        pytest.skip("needs two processors, and affinity")
    monkeypatch.setattr(system, "numa_nodes", lambda: [system.Node(frozenset([cpu]), 1) for cpu in cpus])
    return cpus


def test_threads_stay_on_their_nodes_and_the_caller_stays_free(two_nodes):
    mask = os.sched_getaffinity(0)
    before = {thread.id for thread in psutil.Process().threads()}
    backend = CpuBackend(5)
    started = {thread.id for thread in psutil.Process().threads()} - before
    assert sorted(tuple(os.sched_getaffinity(thread)) for thread in started) == [
        (cpu,) for cpu in two_nodes for _ in range(2)
    ]
    assert os.sched_getaffinity(0) == mask
    assert backend.description.endswith("on 5 threads in 2 NUMA nodes")


def test_nodes_change_no_bit(two_nodes, small_model, small_llm):
    params = SamplingParams(seed=1, max_tokens=8, logprobs=2)
    placed = LLM(small_model, quantization="int8", threads=4)
    assert placed.fingerprint == small_llm.fingerprint
    assert placed.generate("A watch spring", params) == small_llm.generate("A watch spring", params)
