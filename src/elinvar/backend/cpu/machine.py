"""The cores and memory that this process may really use, inside a container or not."""

import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_ROOT = Path("/")


def usable_cores(root: Path = _ROOT) -> int:
    """Physical cores within the affinity mask and the CPU quota.

    A thread more than the quota gets the whole process throttled, and a core's second hardware
    thread finds the multipliers already busy.
    """
    if not hasattr(os, "sched_getaffinity"):
        return psutil.cpu_count(logical=False) or 1
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = len({_read(root / topology.format(cpu)) or cpu for cpu in os.sched_getaffinity(0)})
    for group in _control_groups(root, "cpu"):
        quota, _, period = _read(group / "cpu.max").partition(" ")
        if not quota:
            quota = _read(group / "cpu.cfs_quota_us")
            period = _read(group / "cpu.cfs_period_us")
        if quota.isdigit() and period.isdigit():
            cores = min(cores, max(1, int(quota) // int(period)))
    return cores


def available_memory(root: Path = _ROOT) -> int:
    """Bytes that can still be allocated. Cached files count as free, since they give way."""
    available = psutil.virtual_memory().available
    for group in _control_groups(root, "memory"):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        if limit.isdigit():
            usage = dict(line.split() for line in _read(group / "memory.stat").splitlines())
            used = sum(int(usage.get(kind, 0)) for kind in ("anon", "shmem", "total_rss"))
            available = min(available, max(0, int(limit) - used))
    return available


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's group and its ancestors, in either version of cgroups."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            own = Path(path.lstrip("/"))
            yield from (mount / group for group in (own, *own.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
