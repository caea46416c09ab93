"""All that the scheduler knows of memory."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

from elinvar.backend.base import BLOCK_SIZE
from elinvar.engine.cache.group import CacheGroup
from elinvar.engine.sequence import Sequence


class BlockCopy(NamedTuple):
    group: int
    source: int
    target: int


class CacheManager:
    """Gives a sequence a block table in every cache group, and keeps the groups in step.

    It alone changes a sequence's `tables` and `computed`. Any one sequence must fit every group alone.
    """

    def __init__(self, groups: list[CacheGroup], prefix_caching: bool) -> None:
        self._groups = groups
        self._prefix_caching = prefix_caching
        self._copies: list[BlockCopy] = []

    @property
    def total_blocks(self) -> int:
        """The size of the first group, which keeps every position if any does."""
        return self._groups[0].pool.size

    @property
    def used_blocks(self) -> int:
        """The same share of `total_blocks` as is used of the fullest group."""
        total = self.total_blocks
        return max(-(-group.pool.used * total // group.pool.size) for group in self._groups)

    def match(self, sequence: Sequence) -> int:
        """The blocks of the longest prefix that every group has."""
        hits = sequence.first_output // BLOCK_SIZE
        groups = itertools.cycle(self._groups)
        agreeing = 0
        # A window that has a prefix need not have a shorter one, so each cut asks the others again.
        while agreeing < len(self._groups):
            found = next(groups).match(sequence, hits)
            agreeing = agreeing + 1 if found == hits else 1
            hits = found
        return hits

    def estimate_match(self, sequence: Sequence) -> int:
        """`match` in tokens, for one look-up a step. It notices new blocks, and not evicted ones."""
        if sequence.known_hits is None:
            sequence.known_hits = self.match(sequence)
        limit = sequence.first_output // BLOCK_SIZE
        while sequence.known_hits < limit and self._all_have(sequence.tokens.key(sequence.known_hits)):
            sequence.known_hits += 1
        return sequence.known_hits * BLOCK_SIZE

    def match_will_grow(self, sequence: Sequence, others: Iterable[Sequence]) -> bool:
        """Whether one of the others is about to compute the next block that this one needs."""
        index = self.match(sequence)
        end = (index + 1) * BLOCK_SIZE
        return end < len(sequence.tokens) and any(
            other.computed < end <= len(other.tokens)
            and other.tokens.key(index) == sequence.tokens.key(index)
            for other in others
        )

    def fits(self, sequence: Sequence, spare: int) -> bool:
        """Whether it could be admitted, and leave `spare` blocks free in every group."""
        return self._fits(sequence, self.match(sequence), spare)

    def admit(self, sequence: Sequence, spare: int) -> bool:
        """Starts a sequence from its cached prefix, with room for its tokens, if it `fits`."""
        hits = self.match(sequence)
        if not self._fits(sequence, hits, spare):
            return False
        sequence.tables = [group.open_table(sequence, hits) for group in self._groups]
        sequence.computed = hits * BLOCK_SIZE
        tails = self._parent_tails(sequence)  # Before any allocation, which may evict them.
        self.reserve(sequence, len(sequence.tokens))
        for index, tail in enumerate(tails):
            self._copies.append(BlockCopy(index, tail, sequence.tables[index][hits]))
        if tails:
            sequence.computed = len(sequence.tokens) - 1
        return True

    def reserve(self, sequence: Sequence, length: int) -> bool:
        """Makes room for the next step towards `length` tokens. It changes nothing if it cannot."""
        missing = [(group, count) for group in self._groups if (count := group.missing(sequence, length)) > 0]
        for group, count in missing:
            if count > group.pool.free:
                return False
        for group, count in missing:
            group.extend(sequence, count)
        return True

    def commit(self, sequence: Sequence, count: int) -> None:
        """Notes that `count` more tokens are stored. Rejected drafts are not, and get overwritten."""
        before = sequence.computed
        sequence.computed += count
        if before // BLOCK_SIZE < sequence.computed // BLOCK_SIZE:
            for group in self._groups:
                group.commit(sequence, before)

    def release(self, sequence: Sequence, faulty: bool = False, for_children: bool = False) -> None:
        """Takes its blocks back. A faulty one leaves nothing cached, and one with children everything."""
        if sequence.tables:
            if for_children:
                self._publish_tail(sequence)
            keep = (for_children or self._prefix_caching) and not faulty
            for group in self._groups:
                group.release(sequence, keep, faulty)
        sequence.tables = []
        sequence.computed = 0
        sequence.known_hits = None

    def forget_tail(self, key: bytes) -> None:
        """Drops the unfinished block of a parent whose children have all run."""
        for group in self._groups:
            group.pool.discard(key)

    def take_copies(self) -> list[BlockCopy]:
        """The blocks to copy, in order, before the model runs next."""
        copies = self._copies
        self._copies = []
        return copies

    def _fits(self, sequence: Sequence, hits: int, spare: int) -> bool:
        return all(group.needed_to_admit(sequence, hits) + spare <= group.pool.free for group in self._groups)

    def _all_have(self, key: bytes) -> bool:
        return all(key in group.pool for group in self._groups)

    def _parent_tails(self, sequence: Sequence) -> list[int]:
        """Each group's block of its parent's last tokens, if that is all that the cached prefix lacks."""
        key = sequence.parent_tail
        if key is None or sequence.remaining > BLOCK_SIZE or not self._all_have(key):
            return []
        return [group.pool.block_of(key) for group in self._groups]

    def _publish_tail(self, sequence: Sequence) -> None:
        index, filled = divmod(len(sequence.tokens), BLOCK_SIZE)
        if filled:
            key = sequence.tokens.tail_key
            for group, table in zip(self._groups, sequence.tables, strict=True):
                group.pool.publish(table[index], key)
