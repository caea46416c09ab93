"""Keeps a team of threads on each NUMA node, and puts weights where their team runs.

csrc/runtime/teams.h says which team an address belongs to.
"""

import mmap
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from elinvar import system
from elinvar.backend.cpu import _kernels


class Team(NamedTuple):
    cpus: frozenset[int]
    threads: int


def plan_teams(threads: int, nodes: Sequence[system.Node]) -> list[Team]:
    """Threads for every node, in proportion to its cores. Empty if the system should place them.

    A few threads would fit one node, but every process would then choose the same.
    """
    if len(nodes) < 2 or threads < 2 * len(nodes):
        return []
    counts = [1] * len(nodes)
    for _ in range(threads - len(nodes)):
        least_loaded = min(range(len(nodes)), key=lambda index: (counts[index] + 1) / nodes[index].cores)
        counts[least_loaded] += 1
    return [Team(node.cpus, count) for node, count in zip(nodes, counts, strict=True)]


def start_teams(kernel_set: str, teams: Sequence[Team]) -> _kernels.Device:
    """The caller of a step counts as one of the first team. It stays unbound, and finds that idle core."""
    device = _kernels.Device(kernel_set, [team.threads for team in teams])
    for index, team in enumerate(teams):
        with system.running_on(team.cpus):
            device.start_team(index)
    return device


def place_stripes(device: _kernels.Device, teams: Sequence[Team], buffer: NDArray[np.uint8]) -> None:
    """Touches each page of a new buffer from its team's node, where the kernel then allocates it.

    Unlike binding memory, that needs no privilege, and falls back on other nodes when one is full.
    """
    start = buffer.ctypes.data
    stripes = defaultdict(list)
    for address in range(start - start % _kernels.STRIPE_BYTES, start + len(buffer), _kernels.STRIPE_BYTES):
        offset = address - start
        stripes[device.home_of(address)].append(buffer[max(0, offset) : offset + _kernels.STRIPE_BYTES])
    for home, own in stripes.items():
        with system.running_on(teams[home].cpus):
            for stripe in own:
                _touch(stripe)


def _touch(stripe: NDArray[np.uint8]) -> None:
    stripe[:: mmap.PAGESIZE] = 0
    stripe[-1:] = 0
