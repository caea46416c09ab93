"""The blocks of recurrent state, and the snapshots among them."""

from collections import Counter, OrderedDict
from dataclasses import dataclass

from elinvar.backend.base import BLOCK_SIZE
from elinvar.engine.tokens import Tokens


@dataclass(slots=True, eq=False)
class Snapshot:
    """A block with the state after a prefix. It is never written while it can be found."""

    block: int
    key: bytes
    parent_key: bytes
    """Of the prefix's whole KV blocks."""
    tail: int
    """How many tokens follow those."""
    is_lasting: bool = False
    """If not, it goes with its last claim."""
    readers: int = 0
    """Running sequences that have yet to read it. They keep it from being evicted."""
    claims: int = 0
    """Beams whose children will start from it. They keep it outside the budget, and it is evicted last."""


class StatePool:
    """A block is written by a sequence, holds a snapshot, or is blank.

    At most `budget` snapshots are idle, and the least recently used goes first. Blank blocks are used
    before new memory is touched.
    """

    def __init__(self, size: int, budget: int) -> None:
        self.size = size
        self.budget = budget
        self._blank: list[int] = []
        self._touched = 0
        self._snapshots: dict[bytes, Snapshot] = {}
        self._idle: OrderedDict[Snapshot, None] = OrderedDict()
        self._claimed: OrderedDict[Snapshot, None] = OrderedDict()
        self._tails: dict[bytes, Counter[int]] = {}
        """The lengths of the snapshots' tails, by their parent's key."""

    @property
    def empty(self) -> int:
        """The blocks that can be taken without evicting a snapshot."""
        return self.size - self._touched + len(self._blank)

    @property
    def free(self) -> int:
        return self.empty + len(self._idle) + len(self._claimed)

    @property
    def used(self) -> int:
        return self.size - self.free

    @property
    def snapshots(self) -> int:
        return len(self._snapshots)

    def find(self, key: bytes) -> Snapshot | None:
        return self._snapshots.get(key)

    def latest(self, tokens: Tokens, limit: int, first_block: int = 0) -> int:
        """The longest prefix of at most `limit` tokens that has a snapshot, or 0."""
        for index in reversed(range(first_block, limit // BLOCK_SIZE + 1)):
            if tails := self._tails.get(tokens.parent_key(index)):
                for tail in sorted(tails, reverse=True):
                    length = index * BLOCK_SIZE + tail
                    if length <= limit and tokens.prefix_key(length) in self._snapshots:
                        return length
        return 0

    def allocate(self) -> int:
        """Takes a block for a running sequence. There must be a free one."""
        if not self.empty:
            self.evict(next(iter(self._idle or self._claimed)))
        if self._blank:
            return self._blank.pop()
        self._touched += 1
        return self._touched - 1

    def allocate_for_snapshot(self, pending: int) -> int | None:
        """Takes a block if the budget has room, beside `pending` others that are about to be published."""
        if not self.empty or len(self._idle) + pending >= self.budget:
            if not self._idle:
                return None
            self.evict(next(iter(self._idle)))
        return self.allocate()

    def release(self, block: int) -> None:
        self._blank.append(block)

    def publish(self, block: int, tokens: Tokens, length: int, claim: bool = False) -> Snapshot:
        """Takes back a block that has the state after so many tokens."""
        key = tokens.prefix_key(length)
        snapshot = self._snapshots.get(key)
        if snapshot:
            self.release(block)
        else:
            index, tail = divmod(length, BLOCK_SIZE)
            snapshot = self._snapshots[key] = Snapshot(block, key, tokens.parent_key(index), tail)
            self._tails.setdefault(snapshot.parent_key, Counter())[tail] += 1
        if claim:
            snapshot.claims += 1
        else:
            snapshot.is_lasting = True
        self.touch(snapshot)
        return snapshot

    def begin_reading(self, snapshot: Snapshot) -> None:
        snapshot.readers += 1
        self.touch(snapshot)

    def end_reading(self, snapshot: Snapshot) -> None:
        snapshot.readers -= 1
        if self._has(snapshot):
            self.touch(snapshot)
        elif not snapshot.readers:
            self.release(snapshot.block)

    def end_claim(self, snapshot: Snapshot) -> None:
        snapshot.claims -= 1
        self.touch(snapshot)

    def touch(self, snapshot: Snapshot) -> None:
        """Makes it the most recently used, unless it has been evicted."""
        if not self._has(snapshot):
            return
        self._idle.pop(snapshot, None)
        self._claimed.pop(snapshot, None)
        if snapshot.readers:
            return
        if snapshot.claims:
            self._claimed[snapshot] = None
        elif snapshot.is_lasting:
            self._idle[snapshot] = None
            if len(self._idle) > self.budget:
                self.evict(next(iter(self._idle)))
        else:
            self.evict(snapshot)

    def evict(self, snapshot: Snapshot) -> None:
        """Makes it unfindable. Its block is blank once nobody is about to read it."""
        if not self._has(snapshot):
            return
        del self._snapshots[snapshot.key]
        self._idle.pop(snapshot, None)
        self._claimed.pop(snapshot, None)
        self._tails[snapshot.parent_key] -= Counter([snapshot.tail])
        if not self._tails[snapshot.parent_key]:
            del self._tails[snapshot.parent_key]
        if not snapshot.readers:
            self.release(snapshot.block)

    def evict_all(self, owner: bytes) -> None:
        """Evicts the idle snapshots whose keys begin with `owner`."""
        for snapshot in [snapshot for snapshot in self._idle if snapshot.key.startswith(owner)]:
            self.evict(snapshot)

    def _has(self, snapshot: Snapshot) -> bool:
        return self._snapshots.get(snapshot.key) is snapshot
