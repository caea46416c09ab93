"""What the disk holds of a prefix: blocks of keys and values, and a snapshot of recurrent state."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from elinvar.backend.base import BLOCK_SIZE, Program
from elinvar.engine.cache.disk_store import Bytes, DiskStore
from elinvar.engine.cache.group import CacheGroup
from elinvar.engine.cache.state_pool import StatePool
from elinvar.engine.tokens import Tokens

_STATE = "state"


class Entry(NamedTuple):
    name: str
    """Of its file."""
    key: bytes
    group: int | None
    """None for a snapshot, which has a block of every recurrent group."""
    length: int
    """The tokens of the prefix that it ends."""


class Entries:
    """Names entries, and moves them out of the pools and into them."""

    def __init__(
        self, program: Program, groups: Sequence[CacheGroup], states: StatePool | None, sizes: Sequence[int]
    ) -> None:
        """`sizes` has the bytes of a block of each group, the recurrent ones last."""
        self.groups = groups
        self.states = states
        self._program = program
        self._sizes = sizes
        self._recurrent = range(len(groups), len(sizes))

    def block(self, tokens: Tokens, group: int, length: int) -> Entry:
        """The block that ends after so many tokens. It need not be full."""
        key = tokens.prefix_key(length) if length % BLOCK_SIZE else tokens.key(length // BLOCK_SIZE - 1)
        return Entry(f"kv/{group}-{key.hex()}", key, group, length)

    def snapshot(self, tokens: Tokens, length: int) -> Entry:
        key = tokens.prefix_key(length)
        return Entry(f"{_STATE}/{length}-{key.hex()}", key, None, length)

    def to_resume(self, tokens: Tokens, length: int, first_block: int = 0) -> Iterator[Entry]:
        """All that a sequence needs to go on after so many tokens, the last first."""
        if self.states:
            yield self.snapshot(tokens, length)
        firsts = [max(first_block, group.first_held(length)) for group in self.groups]
        for index in reversed(range(min(firsts, default=length), -(-length // BLOCK_SIZE))):
            end = min(length, (index + 1) * BLOCK_SIZE)
            yield from (
                self.block(tokens, group, end) for group, first in enumerate(firsts) if index >= first
            )

    def size(self, entry: Entry) -> int:
        return sum(self._sizes[len(self.groups) :]) if entry.group is None else self._sizes[entry.group]

    def is_in_memory(self, entry: Entry) -> bool:
        if entry.group is None:
            return bool(self.states and self.states.find(entry.key))
        return entry.key in self.groups[entry.group].pool

    def refresh(self, entry: Entry) -> None:
        """Makes one that is in memory the last to be evicted."""
        if entry.group is not None:
            pool = self.groups[entry.group].pool
            pool.touch(pool.block_of(entry.key))
        elif self.states and (snapshot := self.states.find(entry.key)):
            self.states.touch(snapshot)

    def copy_out(self, entry: Entry) -> list[Bytes]:
        """The contents of one that is in memory."""
        if entry.group is not None:
            return [self._program.read_block(entry.group, self.groups[entry.group].pool.block_of(entry.key))]
        snapshot = self.states and self.states.find(entry.key)
        assert snapshot
        return [self._program.read_block(group, snapshot.block) for group in self._recurrent]

    def copy_in(self, entry: Entry, tokens: Tokens, data: Bytes) -> bool:
        """Puts one into the prefix cache. Returns whether there was room."""
        if entry.group is None:
            return self._copy_state_in(tokens, entry.length, data)
        pool = self.groups[entry.group].pool
        if not pool.free:
            return False
        block = pool.allocate()
        self._program.write_block(entry.group, block, data)
        pool.publish(block, entry.key)
        pool.release([block], keep=True)
        return True

    def _copy_state_in(self, tokens: Tokens, length: int, data: Bytes) -> bool:
        assert self.states
        if (block := self.states.allocate_for_snapshot(0)) is None:
            return False
        edges = itertools.accumulate(self._sizes[len(self.groups) :], initial=0)
        for group, (start, stop) in zip(self._recurrent, itertools.pairwise(edges), strict=True):
            self._program.write_block(group, block, data[start:stop])
        self.states.publish(block, tokens, length)
        return True


def snapshot_lengths(store: DiskStore) -> set[int]:
    """The lengths of the prefixes, whichever they are, that have a snapshot on disk."""
    lengths = (name.removeprefix(f"{_STATE}/").partition("-")[0] for name in store.names(_STATE))
    return {int(length) for length in lengths if length.isdecimal()}
