"""The path for any POSIX system. `linux.py` has the same functions, and says what each is for."""

import mmap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from elinvar.system.node import Node

_ROOT = Path("/")


def usable_cores(root: Path = _ROOT) -> int:
    return psutil.cpu_count(logical=False) or psutil.cpu_count() or 1


def available_memory(root: Path = _ROOT) -> int:
    return psutil.virtual_memory().available


def numa_nodes(root: Path = _ROOT) -> list[Node]:
    return []


@contextmanager
def running_on(cpus: Iterable[int]) -> Iterator[None]:
    """The system alone places threads."""
    yield


def prefer_huge_pages(memory: mmap.mmap) -> None:
    """The system alone chooses the size of pages."""
