"""A NUMA node, as both paths describe it."""

from typing import NamedTuple


class Node(NamedTuple):
    """The part of a NUMA node that this process may use."""

    cpus: frozenset[int]
    """Its CPUs within the affinity mask."""
    cores: int
    """The physical cores among them, whatever the CPU quota."""
