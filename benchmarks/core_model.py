"""Projects a profile's regions onto a machine with more cores. Nothing here is measured."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from elinvar.backend.cpu.profile import Region


@dataclass(frozen=True)
class Machine:
    speeds: Sequence[float]
    """Of each thread's core, as a share of the one that was profiled. The first runs what is serial."""
    bandwidth: float
    """Bytes a second, for all threads together."""
    barrier: float
    """Seconds to start a region's threads, and to learn that they have finished."""


class Projected(NamedTuple):
    """Seconds, for one region and the serial work before it."""

    alone: float
    """On one thread, as it was profiled."""
    computing: float
    """On all threads, if memory were never the limit."""
    seconds: float
    """On all threads, with the machine's bandwidth."""
    reading: float
    """The time that its bytes take at that bandwidth."""


def project(region: Region, machine: Machine) -> Projected:
    work = sum(region.tasks)
    ends = finish_times(region.tasks, machine.speeds)
    overhead = region.serial / machine.speeds[0] + (machine.barrier if len(region.tasks) > 1 else 0)
    # While the busy threads ask for more than the bandwidth, all are slowed alike.
    appetite = region.bytes / work / machine.bandwidth if work else 0
    busy = sum(machine.speeds)
    seconds = previous = 0.0
    for end, speed in sorted(zip(ends, machine.speeds, strict=True)):
        seconds += (end - previous) * max(1, busy * appetite)
        previous = end
        busy -= speed
    return Projected(
        alone=region.serial + work,
        computing=overhead + max(ends),
        seconds=overhead + seconds,
        reading=region.bytes / machine.bandwidth,
    )


def finish_times(tasks: Sequence[float], speeds: Sequence[float]) -> list[float]:
    """When each thread is done, by the rule of csrc/runtime/thread_pool.h: its own run, then others' ends."""
    threads = len(speeds)
    cuts = [-(-len(tasks) * thread // threads) for thread in range(threads + 1)]
    nexts = cuts[:-1]
    ends = cuts[1:]
    finished = [0.0] * threads
    # Each entry is a time, how many runs its thread has emptied by then, and the thread.
    free = [(0.0, 0, thread) for thread in range(threads)]
    while free:
        now, emptied, thread = heapq.heappop(free)
        owner = (thread + emptied) % threads
        if nexts[owner] == ends[owner]:
            if emptied + 1 < threads:
                heapq.heappush(free, (now, emptied + 1, thread))
            continue
        if owner == thread:
            task = nexts[owner]
            nexts[owner] += 1
        else:
            ends[owner] -= 1
            task = ends[owner]
        finished[thread] = now + tasks[task] / speeds[thread]
        heapq.heappush(free, (finished[thread], emptied, thread))
    return finished
