"""Decides how many blocks of recurrent state there are, and how many of them may be snapshots."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from elinvar.errors import SetupError
from elinvar.request.options import EngineOptions

# State takes at most this share of the free memory, and snapshots by default half of that.
_SHARE = 0.25
# By default there are no more snapshots than this, unless more fit a small amount of memory.
_USUAL_SNAPSHOTS = 64
_SMALL_BYTES = 2**30
_MOST_SNAPSHOTS = 4096


class StateMemory(NamedTuple):
    """In one process."""

    free_bytes: int
    kv_bytes: int
    """The least that the KV cache needs of it."""
    block_bytes: int
    """Of one sequence's state, in all recurrent groups."""


class StatePlan(NamedTuple):
    blocks: int
    snapshots: int


def plan_state(options: EngineOptions, memories: Sequence[StateMemory]) -> StatePlan:
    memories = [memory for memory in memories if memory.block_bytes]
    given = options.state_snapshots
    for memory in memories:
        _check(memory, given or 0)
    most = min((memory.free_bytes - memory.kv_bytes) // memory.block_bytes for memory in memories)
    share = min(int(_SHARE * memory.free_bytes) // memory.block_bytes for memory in memories)
    share = max(1, min(share, most))
    if given is None:
        small = _SMALL_BYTES // max(memory.block_bytes for memory in memories)
        snapshots = min(share // 2, max(_USUAL_SNAPSHOTS, small), _MOST_SNAPSHOTS)
    else:
        snapshots = given
    running = max(share - snapshots, share - share // 2)
    # A beam needs its parent's block beside its own.
    return StatePlan(min(most, snapshots + min(running, 2 * options.max_num_seqs)), snapshots)


def bytes_with_state(options: EngineOptions, kv_bytes: int, block_bytes: int) -> int:
    """The free memory in which `plan_state` leaves `kv_bytes`, beside a sequence and a snapshot or more."""
    blocks = 1 + (1 if options.state_snapshots is None else options.state_snapshots)
    return math.ceil(kv_bytes / (1 - _SHARE)) + blocks * block_bytes


def _check(memory: StateMemory, snapshots: int) -> None:
    left = max(0, memory.free_bytes - memory.kv_bytes)
    if (1 + snapshots) * memory.block_bytes <= left:
        return
    problem = (
        f"a sequence's recurrent state needs {memory.block_bytes / 1e6:,.1f} MB of memory, and "
        f"{left / 1e6:,.1f} MB is free beside the KV cache"
    )
    if memory.block_bytes <= left:
        fitting = left // memory.block_bytes - 1
        raise SetupError(f"--state-snapshots is {snapshots}, but only {fitting} fit: {problem}")
    raise SetupError(f"{problem}; use --quantization, or lower --kv-cache-tokens or --max-model-len")
