"""The path for any POSIX system. `linux.py` has the same names, and says what each is for."""

import ctypes
import fcntl
import mmap
import os
import socket
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from elinvar.system.records import Node, PrivateClient

# macOS grants a higher limit, but may then open no more files than this, its OPEN_MAX.
MAX_DESCRIPTORS = 10240
# macOS's own temporary folder takes half of the 104 bytes that a socket's path may have.
SOCKET_FOLDER: str | None = "/tmp"
# Where there is a limit, it counts the allocator's reservations, which may be large and stay unused.
CAN_LIMIT_MEMORY = False

_ROOT = Path("/")
_LOOPBACK = "127.0.0.1"
# About what Linux gives. macOS gives 8 KiB, which is less than one token mask.
_SOCKET_BUFFER_BYTES = 256 << 10


def usable_cores(root: Path = _ROOT) -> int:
    """On Apple silicon, only the fastest kind: each operation would wait for the efficiency cores."""
    return _sysctl(b"hw.perflevel0.physicalcpu") or psutil.cpu_count(logical=False) or psutil.cpu_count() or 1


def numa_nodes(root: Path = _ROOT) -> list[Node]:
    return []


@contextmanager
def running_on(cpus: Iterable[int]) -> Iterator[None]:
    """The system alone places threads."""
    yield


def available_memory(root: Path = _ROOT) -> int:
    return psutil.virtual_memory().available


def prefer_huge_pages(memory: mmap.mmap) -> None:
    """The system alone chooses the size of pages."""


def limit_memory(more_bytes: int) -> None:
    """Another process has to watch this one; see `CAN_LIMIT_MEMORY`."""


def oom_kills() -> int:
    return 0


def open_shared_memory() -> int:
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def sync_to_disk(descriptor: int) -> None:
    """macOS's fsync leaves the data in the drive's cache. Some file systems have nothing stronger."""
    if full_sync := getattr(fcntl, "F_FULLFSYNC", None):
        with suppress(OSError):
            fcntl.fcntl(descriptor, full_sync)
            return
    os.fsync(descriptor)


def socket_pair() -> tuple[socket.socket, socket.socket]:
    pair = socket.socketpair()
    for end in pair:
        with suppress(OSError):
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER_BYTES)
            end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _SOCKET_BUFFER_BYTES)
    return pair


def drop_when_unread(connection: socket.socket, seconds: float) -> bool:
    return False


def private_address() -> str:
    """A free port on loopback, which the same processes can reach as an abstract socket on Linux."""
    return f"{_LOOPBACK}:0"


def private_client(address: str, port: int) -> PrivateClient:
    with ExitStack() as on_failure:
        client = on_failure.enter_context(socket.socket())
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        client.bind((_LOOPBACK, 0))
        on_failure.pop_all()
    return PrivateClient(client, (_LOOPBACK, port), f"ipv4:{_LOOPBACK}:{client.getsockname()[1]}")


def _sysctl(name: bytes) -> int:
    """One of the kernel's integers, or 0 if it has none of that name."""
    value = ctypes.c_int(0)
    size = ctypes.c_size_t(ctypes.sizeof(value))
    if read := getattr(ctypes.CDLL(None), "sysctlbyname", None):
        read(name, ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
    return value.value
