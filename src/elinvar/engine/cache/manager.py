"""All that the scheduler knows of memory."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

from elinvar.backend.base import BLOCK_SIZE, Program
from elinvar.engine.cache.disk_entries import Entries
from elinvar.engine.cache.disk_reader import DiskReader
from elinvar.engine.cache.disk_store import DiskStore
from elinvar.engine.cache.disk_writer import DiskWriter
from elinvar.engine.cache.group import CacheGroup
from elinvar.engine.cache.state import StateGroups
from elinvar.engine.sequence import Sequence
from elinvar.request.events import Stats


class BlockCopy(NamedTuple):
    group: int
    source: int
    target: int


class CacheManager:
    """Gives a sequence a block table in every cache group, and keeps the groups in step.

    It alone changes a sequence's `tables`, `checkpoints` and `computed`. Any one sequence must fit every
    group alone. With recurrent state a sequence resumes only at a snapshot. That may lie within a KV
    block, which is then copied.
    """

    def __init__(
        self, groups: list[CacheGroup], prefix_caching: bool, state: StateGroups | None = None
    ) -> None:
        """`groups` are those of keys and values. The recurrent groups' tables come after theirs."""
        self._groups = groups
        self._state = state
        self._prefix_caching = prefix_caching
        self._copies: list[BlockCopy] = []
        self._writer: DiskWriter | None = None
        self._reader: DiskReader | None = None

    def extend_to_disk(self, store: DiskStore, program: Program, block_bytes: list[int]) -> None:
        """Backs the prefix cache with files. `exchange_with_disk` must then be called between steps."""
        entries = Entries(program, self._groups, self._state.pool if self._state else None, block_bytes)
        self._writer = DiskWriter(store, entries)
        self._reader = DiskReader(store, entries, self._writer.note)

    def exchange_with_disk(self, has_streams: bool) -> None:
        if self._writer and self._reader:
            self._writer.flush(has_streams)
            self._reader.advance()

    def wait_for_disk(self, seconds: float) -> bool:
        """Returns whether anything was being read."""
        return bool(self._reader and self._reader.wait(seconds))

    def awaits_disk(self, sequence: Sequence, spare: int) -> bool:
        """Whether a sequence that `fits` should wait, since the disk may have more of its prefix."""
        if not self._reader or not self.fits(sequence, spare):
            return False
        return self._reader.is_pending(sequence, self.match(sequence))

    @property
    def interrupted(self) -> list[Sequence]:
        """Those whose step began and was never committed, and cannot run again. They must be released."""
        return list(self._state.in_flight) if self._state else []

    def report(self, stats: Stats) -> None:
        """The total is the first group's, which keeps every position if any does. Use is the fullest's."""
        pools = [group.pool for group in self._groups]
        if pools:
            total = stats.total_blocks = pools[0].size
            stats.used_blocks = max(-(-pool.used * total // pool.size) for pool in pools)
        if self._reader:
            stats.restored_tokens = self._reader.restored_tokens
        if self._state:
            stats.state_slots = self._state.slots
            stats.snapshots = self._state.pool.snapshots
            stats.max_snapshots = self._state.pool.budget

    def discard_prefixes(self, owner: bytes) -> None:
        """Drops what no sequence is using, as far as its keys begin with `owner`."""
        for group in self._groups:
            group.pool.discard_all(owner)
        if self._state:
            self._state.pool.evict_all(owner)

    def announce(self, sequence: Sequence) -> None:
        """Notes a sequence that will ask to be admitted."""
        if self._state and not sequence.is_streaming:
            self._state.branches.announce(sequence)

    def match(self, sequence: Sequence) -> int:
        """The tokens of the longest prefix that every group has."""
        limit = sequence.first_output
        while True:
            hits = self._match_blocks(sequence, limit // BLOCK_SIZE)
            if not self._state:
                return hits * BLOCK_SIZE
            found = self._state.pool.latest(sequence.tokens, min(limit, (hits + 1) * BLOCK_SIZE - 1))
            if found < hits * BLOCK_SIZE:
                limit = found
            elif found % BLOCK_SIZE and not self._all_have(sequence.tokens.prefix_key(found)):
                limit = found - 1
            else:
                return found

    def estimate_match(self, sequence: Sequence) -> int:
        """`match`, for about one look-up a step. It notices new blocks, and not evicted ones."""
        state = self._state
        if sequence.known_hits is None:
            sequence.known_snapshot = self.match(sequence)
            hits = sequence.known_snapshot // BLOCK_SIZE
            sequence.known_hits = state.branches.longest_computed(sequence, hits) if state else hits
        before = sequence.known_hits
        limit = sequence.first_output
        is_computed = state.branches.computed.__contains__ if state else self._all_have
        for index in range(before, limit // BLOCK_SIZE):
            if not is_computed(sequence.tokens.key(index)):
                break
            sequence.known_hits = index + 1
        end = sequence.known_hits * BLOCK_SIZE
        if not state:
            return end
        found = state.pool.latest(sequence.tokens, min(limit, end + BLOCK_SIZE - 1), before)
        sequence.known_snapshot = max(sequence.known_snapshot, found)
        return sequence.known_snapshot

    def match_will_grow(self, sequence: Sequence, others: Iterable[Sequence]) -> bool:
        """Whether one of the others, which run, is about to compute what this one needs next.

        If so, that one will leave whatever this one needs to go on from there.
        """
        hit = self.match(sequence)
        if self._state:
            return self._state.ask_for_snapshot(sequence, hit, others)
        index = hit // BLOCK_SIZE
        end = hit + BLOCK_SIZE
        return end < len(sequence.tokens) and any(
            other.computed < end <= len(other.tokens)
            and other.tokens.key(index) == sequence.tokens.key(index)
            for other in others
        )

    def fits(self, sequence: Sequence, spare: int) -> bool:
        """Whether it could be admitted, and leave `spare` blocks free in every KV group."""
        return self._has_state_room and self._fits(sequence, self.match(sequence) // BLOCK_SIZE, spare)

    def admit(self, sequence: Sequence, spare: int) -> bool:
        """Starts a sequence from its cached prefix, with room for its tokens, if it `fits`."""
        if not self._has_state_room:
            return False
        hit = self.match(sequence)
        hits = hit // BLOCK_SIZE
        if not self._fits(sequence, hits, spare):
            return False
        sequence.tables = [group.open_table(sequence, hits) for group in self._groups]
        sequence.computed = hit
        if self._state:
            sequence.tables += [[] for _ in range(self._state.count)]
            self._state.open(sequence)
        elif self._has_parent_tail(sequence):
            sequence.computed = len(sequence.tokens) - 1
        tails = self._tails(sequence)  # Before any allocation, which may evict them.
        self.reserve(sequence, len(sequence.tokens))
        for index, tail in enumerate(tails):
            self._copies.append(BlockCopy(index, tail, sequence.tables[index][hits]))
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

    def begin(self, sequence: Sequence, count: int) -> None:
        """Readies its tables for one step of `count` tokens and any draft, after the step's admissions."""
        if self._state:
            table, sequence.checkpoints = self._state.begin(sequence, sequence.computed + count)
            sequence.tables[len(self._groups) :] = [table] * self._state.count

    def tables_ahead(self, sequences: list[Sequence], positions: list[int]) -> list[list[list[int]]] | None:
        """Each one's tables for the token that follows its current step, or None if any has no room.

        What is written through them changes nothing until `begin_ahead`.
        """
        paged = len(self._groups)
        for sequence, position in zip(sequences, positions, strict=True):
            if not position % BLOCK_SIZE:
                self.reserve(sequence, position + 1)
                if any(len(table) <= position // BLOCK_SIZE for table in sequence.tables[:paged]):
                    return None
        if not (state := self._state):
            return [sequence.tables for sequence in sequences]
        if not state.reserve_spares(sequences):
            return None
        return [
            sequence.tables[:paged] + [state.table_ahead(sequence)] * state.count for sequence in sequences
        ]

    def begin_ahead(self, sequences: Iterable[Sequence]) -> list[BlockCopy]:
        """`begin`, for a step that has run through `tables_ahead`. The copies take its snapshots."""
        copies = []
        if state := self._state:
            groups = range(len(self._groups), len(self._groups) + state.count)
            for sequence in sequences:
                table, sequence.checkpoints = state.begin_ahead(sequence)
                sequence.tables[groups.start :] = [table] * state.count
                for snapshot in table[1:-1]:
                    copies += [BlockCopy(group, table[-1], snapshot) for group in groups]
        return copies

    def end_ahead(self) -> None:
        """Takes back the memory that only steps which run ahead need."""
        if self._state:
            self._state.release_spares()

    def commit(self, sequence: Sequence, count: int) -> None:
        """Notes that `count` more tokens are stored. Rejected drafts are not, and get overwritten."""
        before = sequence.computed
        sequence.computed += count
        if self._state:
            for position in self._state.commit(sequence, before):
                self._publish_prefix(sequence, position)
                if self._writer and position <= sequence.prompt_length:
                    self._writer.offer_snapshot(sequence, position)
        if before // BLOCK_SIZE < sequence.computed // BLOCK_SIZE:
            for group in self._groups:
                group.commit(sequence, before)
            if self._writer:
                self._writer.offer_filled(sequence, before)

    def release(self, sequence: Sequence, faulty: bool = False, for_children: bool = False) -> None:
        """Takes its blocks back. A faulty one leaves nothing cached, and one with children everything."""
        if sequence.tables:
            is_resumable = (
                self._state.release(sequence, faulty, for_children) if self._state else for_children
            )
            if is_resumable:
                self._publish_prefix(sequence, sequence.computed)
            keep = (for_children or self._prefix_caching) and not faulty
            for group in self._groups:
                group.release(sequence, keep, faulty)
            if self._writer and not faulty and not for_children:
                self._writer.offer_finished(sequence)
        if self._reader:
            self._reader.forget(sequence)
        sequence.tables = []
        sequence.checkpoints = ()
        sequence.computed = 0
        sequence.known_hits = None

    def forget(self, parent: Sequence) -> None:
        """Drops what only the children of a sequence had a use for."""
        key = parent.tokens.tail_key
        if self._state:
            self._state.forget(parent)
            if self._state.pool.find(key):
                return
        for group in self._groups:
            group.pool.discard(key)

    def take_copies(self) -> list[BlockCopy]:
        """The blocks to copy, in order, before the model runs next."""
        copies = self._copies
        self._copies = []
        return copies

    @property
    def _has_state_room(self) -> bool:
        return not self._state or self._state.has_room

    def _match_blocks(self, sequence: Sequence, limit: int) -> int:
        """The longest prefix, of at most `limit` blocks, that every KV group has."""
        groups = itertools.cycle(self._groups)
        agreeing = 0
        # A window that has a prefix need not have a shorter one, so each cut asks the others again.
        while agreeing < len(self._groups):
            found = next(groups).match(sequence, limit)
            agreeing = agreeing + 1 if found == limit else 1
            limit = found
        return limit

    def _fits(self, sequence: Sequence, hits: int, spare: int) -> bool:
        return all(group.needed_to_admit(sequence, hits) + spare <= group.pool.free for group in self._groups)

    def _all_have(self, key: bytes) -> bool:
        return all(key in group.pool for group in self._groups)

    def _has_parent_tail(self, sequence: Sequence) -> bool:
        """Whether its parent's last tokens are cached, and are all that the cached prefix lacks."""
        key = sequence.parent_tail
        return key is not None and sequence.remaining <= BLOCK_SIZE and self._all_have(key)

    def _tails(self, sequence: Sequence) -> list[int]:
        """Each KV group's block with the last of its computed tokens, if they do not fill it."""
        if not sequence.computed % BLOCK_SIZE:
            return []
        key = sequence.tokens.prefix_key(sequence.computed)
        tails = [group.pool.block_of(key) for group in self._groups]
        for group, tail in zip(self._groups, tails, strict=True):
            group.pool.touch(tail)
        return tails

    def _publish_prefix(self, sequence: Sequence, length: int) -> None:
        for group in self._groups:
            group.publish_prefix(sequence, length)
