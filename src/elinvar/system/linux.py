"""The path for Linux, inside a container or not. A `root` has /proc and /sys below it."""

import mmap
import os
import re
import resource
import socket
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from elinvar.system.records import Node, PrivateClient

MAX_DESCRIPTORS = 2**31 - 1
"""The most that a process may ask for, if its hard limit allows."""
SOCKET_FOLDER: str | None = None
"""Where to make a temporary folder that will hold sockets. None is the usual place."""
CAN_LIMIT_MEMORY = True
"""Whether `limit_memory` has an effect."""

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


def prefer_huge_pages(memory: mmap.mmap) -> None:
    """A kernel without huge pages refuses the hint, and everything still works."""
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)


def limit_memory(more_bytes: int) -> None:
    """Makes this process's allocations fail once they exceed its present ones by this much."""
    limit = psutil.Process().memory_info().data + more_bytes
    _, ceiling = resource.getrlimit(resource.RLIMIT_DATA)
    if ceiling == resource.RLIM_INFINITY or limit < ceiling:
        resource.setrlimit(resource.RLIMIT_DATA, (limit, ceiling))


def oom_kills() -> int:
    """How many processes the kernel has killed for lack of memory, or 0 where it does not say."""
    found = re.search(r"^oom_kill (\d+)", _read(_ROOT / "proc/vmstat"), re.MULTILINE)
    return int(found[1]) if found else 0


def open_shared_memory() -> int:
    """The descriptor of an empty file without a name, which other processes can inherit and map."""
    return os.memfd_create("elinvar")


def sync_to_disk(descriptor: int) -> None:
    """Returns once a file or a folder would survive a power cut."""
    os.fsync(descriptor)


def socket_pair() -> tuple[socket.socket, socket.socket]:
    """Connected sockets, with buffers that hold a step's messages."""
    return socket.socketpair()


def drop_when_unread(connection: socket.socket, seconds: float) -> bool:
    """Has the kernel drop a TCP peer that takes none of its bytes for this long. Returns whether it will."""
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(min(1000 * seconds, 2**31 - 1)))
    return True


def private_address() -> str:
    """A new address in gRPC's form, which only this machine can reach, and which leaves no file behind."""
    return f"unix-abstract:elinvar-{uuid.uuid4().hex}"


def private_client(address: str, port: int) -> PrivateClient:
    """`port` is what gRPC returned when it was given the `private_address`."""
    server_name = address.removeprefix("unix-abstract:")
    name = f"{server_name}-{uuid.uuid4().hex}"
    with ExitStack() as on_failure:
        client = on_failure.enter_context(socket.socket(socket.AF_UNIX))
        client.bind(f"\0{name}")
        on_failure.pop_all()
    return PrivateClient(client, f"\0{server_name}", f"unix-abstract:{name}")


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
