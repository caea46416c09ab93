"""A record of the parallel regions that the CPU back end runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from elinvar.backend.cpu import _kernels


class Region(NamedTuple):
    """One loop of the thread pool. Times are in seconds."""

    op: str
    node: int
    """The operation's place in its program, or -1 for sampling."""
    serial: float
    """Since the region before, whether spent in C++ or in Python."""
    bytes: int
    """Of the weights, keys, values and state that it reads."""
    tasks: list[float]


@contextmanager
def profiling(device: _kernels.Device, threads: int) -> Iterator[list[Region]]:
    """Meanwhile work is divided as for so many threads, and runs on one. The list is filled at the end."""
    regions: list[Region] = []
    device.start_profile(threads)
    try:
        yield regions
    finally:
        regions += map(Region._make, device.end_profile())
