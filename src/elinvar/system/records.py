"""What the functions of both paths return."""

import socket
from typing import NamedTuple


class Node(NamedTuple):
    """The part of a NUMA node that this process may use."""

    cpus: frozenset[int]
    """Its CPUs within the affinity mask."""
    cores: int
    """The physical cores among them, whatever the CPU quota."""


class PrivateClient(NamedTuple):
    """A socket for reaching a gRPC server at a private address. It is bound, and not yet connected."""

    socket: socket.socket
    target: str | tuple[str, int]
    """What to connect it to."""
    peer: str
    """The name that gRPC will know it by."""
