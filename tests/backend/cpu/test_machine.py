import os

import pytest

from elinvar.backend.cpu import machine


def fake_root(tmp_path, files):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    return tmp_path


@pytest.fixture
def eight_threads(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)), raising=False)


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
    assert machine.usable_cores(fake_root(tmp_path, files)) == cores


def test_memory_follows_the_limit_and_counts_cached_files_as_free(tmp_path):
    files = {"proc/self/cgroup": "0::/", "sys/fs/cgroup/memory.max": "1000000"}
    files["sys/fs/cgroup/memory.stat"] = "anon 300000\nfile 600000"
    assert machine.available_memory(fake_root(tmp_path, files)) == 700_000
