"""The path for Linux, inside a container or not. A `root` has /proc and /sys below it."""

import mmap
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from elinvar.system.node import Node

_ROOT = Path("/")


def usable_cores(root: Path = _ROOT) -> int:
    """Physical cores within the affinity mask and the CPU quota.

    A thread more than the quota gets the whole process throttled, and a core's second hardware
    thread finds the multipliers already busy.
    """
    cores = _physical_cores(root, os.sched_getaffinity(0))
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


def numa_nodes(root: Path = _ROOT) -> list[Node]:
    """The nodes on which this process may both run and allocate, by their ids. Empty if sysfs has none."""
    mask = os.sched_getaffinity(0)
    nodes = []
    for number in sorted(_allowed_memory_nodes(root)):
        cpus = _numbers(_read(root / f"sys/devices/system/node/node{number}/cpulist")) & mask
        if cpus:
            nodes.append(Node(cpus, _physical_cores(root, cpus)))
    return nodes


@contextmanager
def running_on(cpus: Iterable[int]) -> Iterator[None]:
    """Keeps this thread on these CPUs, if the kernel agrees. Threads that it starts meanwhile stay there."""
    before = os.sched_getaffinity(0)
    with suppress(OSError):
        os.sched_setaffinity(0, cpus)
    try:
        yield
    finally:
        with suppress(OSError):
            os.sched_setaffinity(0, before)


def prefer_huge_pages(memory: mmap.mmap) -> None:
    """A kernel without huge pages refuses the hint, and everything still works."""
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)


def _physical_cores(root: Path, cpus: Iterable[int]) -> int:
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    return len({_read(root / topology.format(cpu)) or cpu for cpu in cpus})


def _allowed_memory_nodes(root: Path) -> frozenset[int]:
    """The nodes that have memory, within the cpuset and any binding, such as `numactl --membind`."""
    nodes = _numbers(_read(root / "sys/devices/system/node/has_memory"))
    if cpuset := re.search(r"^Mems_allowed_list:\s*(\S+)", _read(root / "proc/self/status"), re.MULTILINE):
        nodes &= _numbers(cpuset[1])
    # Each line has the policy, and costs a walk over its mapping's pages.
    with suppress(OSError), open(root / "proc/self/numa_maps", "rb", buffering=0) as mappings:
        if binding := re.match(rb"\w+ bind\S*:([\d,-]+)", mappings.readline()):
            nodes &= _numbers(binding[1].decode())
    return nodes


def _numbers(ranges: str) -> frozenset[int]:
    """Reads the kernel's form of a list, such as 0-3,8."""
    numbers: set[int] = set()
    for first, last in re.findall(r"(\d+)(?:-(\d+))?", ranges):
        numbers.update(range(int(first), int(last or first) + 1))
    return frozenset(numbers)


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
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
