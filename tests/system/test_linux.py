import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from elinvar.system import Node, linux

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the path for Linux")


def fake_root(tmp_path, files):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    return tmp_path


@pytest.fixture
def eight_threads(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)))


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "max 100000"}, 8),
        ({"proc/self/cgroup": "0::/pod/box", "sys/fs/cgroup/pod/cpu.max": "250000 100000"}, 2),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        (
            {
                "proc/self/cgroup": "3:cpu,cpuacct:/docker/1",
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "300000",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
            },
            3,
        ),
        (
            {
                f"sys/devices/system/cpu/cpu{i}/topology/thread_siblings_list": f"{i % 4},{i % 4 + 4}"
                for i in range(8)
            },
            4,
        ),
    ],
)
def test_threads_follow_the_quota_and_the_physical_cores(tmp_path, eight_threads, files, cores):
    assert linux.usable_cores(fake_root(tmp_path, files)) == cores


def test_memory_follows_the_limit_and_counts_cached_files_as_free(tmp_path):
    files = {"proc/self/cgroup": "0::/", "sys/fs/cgroup/memory.max": "1000000"}
    files["sys/fs/cgroup/memory.stat"] = "anon 300000\nfile 600000"
    assert linux.available_memory(fake_root(tmp_path, files)) == 700_000


def numa_files(cpus_by_node, has_memory=None, cpuset=None, policy=None):
    """16 CPUs, of which each shares a core with the one 8 further on."""
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    files = {topology.format(cpu): f"{cpu % 8},{cpu % 8 + 8}" for cpu in range(16)}
    files |= {f"sys/devices/system/node/node{node}/cpulist": cpus for node, cpus in cpus_by_node.items()}
    files["sys/devices/system/node/has_memory"] = has_memory or ",".join(map(str, cpus_by_node))
    if cpuset:
        files["proc/self/status"] = f"Name:\tpython\nMems_allowed:\tff\nMems_allowed_list:\t{cpuset}"
    if policy:
        files["proc/self/numa_maps"] = f"55d0c0a00000 {policy} file=/usr/bin/python mapped=1 N0=1"
    return files


TWO_SOCKETS = {0: "0-3,8-11", 1: "4-7,12-15"}
FIRST = Node(frozenset({0, 1, 2, 3, 8, 9, 10, 11}), cores=4)
SECOND = Node(frozenset({4, 5, 6, 7, 12, 13, 14, 15}), cores=4)
NUMA_CASES = {
    "no sysfs": ({}, range(16), []),
    "two sockets": (numa_files(TWO_SOCKETS, cpuset="0-1", policy="default"), range(16), [FIRST, SECOND]),
    "sparse ids": (numa_files({10: "4-7,12-15", 2: "0-3,8-11"}), range(16), [FIRST, SECOND]),
    "a node without CPUs": (numa_files(TWO_SOCKETS | {2: ""}), range(16), [FIRST, SECOND]),
    "a node without memory": (numa_files(TWO_SOCKETS, has_memory="1"), range(16), [SECOND]),
    "a cpuset": (numa_files(TWO_SOCKETS, cpuset="0"), range(16), [FIRST]),
    "bound memory": (numa_files(TWO_SOCKETS, policy="bind:1"), range(16), [SECOND]),
    "bound with a flag": (numa_files(TWO_SOCKETS, policy="bind=static:0,2-3"), range(16), [FIRST]),
    "preferred memory": (numa_files(TWO_SOCKETS, policy="prefer:1"), range(16), [FIRST, SECOND]),
    "a mask on one node": (numa_files(TWO_SOCKETS), SECOND.cpus, [SECOND]),
    "a mask that splits cores": (
        numa_files(TWO_SOCKETS),
        {0, 8, 4, 13},
        [Node(frozenset({0, 8}), cores=1), Node(frozenset({4, 13}), cores=2)],
    ),
}


@pytest.mark.parametrize(("files", "mask", "nodes"), NUMA_CASES.values(), ids=NUMA_CASES)
def test_nodes_are_those_with_usable_cpus_and_memory(tmp_path, monkeypatch, files, mask, nodes):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(mask))
    assert linux.numa_nodes(fake_root(tmp_path, files)) == nodes


def test_threads_that_start_on_some_cpus_stay_there_and_no_other_moves():
    mask = os.sched_getaffinity(0)
    one = {max(mask)}
    with ThreadPoolExecutor(1) as earlier, ThreadPoolExecutor(1) as within:
        assert earlier.submit(os.sched_getaffinity, 0).result() == mask
        with pytest.raises(LookupError), linux.running_on(one):
            assert os.sched_getaffinity(0) == one
            assert earlier.submit(os.sched_getaffinity, 0).result() == mask
            assert within.submit(os.sched_getaffinity, 0).result() == one
            raise LookupError
        assert os.sched_getaffinity(0) == mask
        assert within.submit(os.sched_getaffinity, 0).result() == one


@pytest.mark.parametrize("cpus", [frozenset(), frozenset({100_000})])
def test_cpus_that_the_kernel_refuses_change_nothing(cpus):
    mask = os.sched_getaffinity(0)
    with linux.running_on(cpus):
        assert os.sched_getaffinity(0) == mask
