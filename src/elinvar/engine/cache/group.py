"""One cache group: the block tables of layers that keep the same kind of state.

A group with a sliding window holds only the blocks that the next tokens can see:

    positions   [ passed ............ | window ......... | next chunk | not yet reached ]
    its table   [ NO_BLOCK ...        | held ........................ ]
                                                         ^ computed

A prefix can be reused only where the window before its end is still cached. So a passed block
stays in the prefix cache if it lies before a place where another request is likely to branch off.
"""

from elinvar.backend.base import BLOCK_SIZE, NO_BLOCK, first_visible_block
from elinvar.engine.cache.block_pool import BlockPool
from elinvar.engine.cache.recent_keys import RecentKeys
from elinvar.engine.sequence import Sequence

BRANCH_SLACK = 1024
"""How many of a prompt's last tokens another request may replace, and still reuse the rest."""


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


def peak_blocks(window: int, max_chunk: int, context: int) -> int:
    """The most blocks that one sequence holds in a group, if a step gives it up to `max_chunk` tokens."""
    whole = blocks_for(context)
    if not window:
        return whole
    return min(whole, blocks_for(window - 1) + blocks_for(BLOCK_SIZE - 1 + max_chunk))


class CacheGroup:
    """Lengths are in tokens. `hits`, `limit` and indices count blocks."""

    def __init__(self, index: int, pool: BlockPool, window: int, peak: int) -> None:
        """`index` is the place of this group's table among a sequence's, and `peak` from `peak_blocks`."""
        self.pool = pool
        self._index = index
        self.window = window
        self._peak = peak
        self._kept: dict[Sequence, list[range]] = {}
        """The blocks of each running sequence that stay cached once they have passed."""
        self._dropped = RecentKeys()

    def match(self, sequence: Sequence, limit: int) -> int:
        """The longest prefix, of at most `limit` blocks, that a sequence can go on from."""
        if not self.window:
            return next(
                (index for index in range(limit) if sequence.tokens.key(index) not in self.pool), limit
            )
        end = limit
        for index in reversed(range(limit)):
            if index < self.first_held(end * BLOCK_SIZE):
                break
            if sequence.tokens.key(index) not in self.pool:
                end = index
        return end

    def needed_to_admit(self, sequence: Sequence, hits: int) -> int:
        """The free blocks that it would take. Sharing a block that is in use takes none."""
        computed = hits * BLOCK_SIZE
        held = self._table_length(computed, len(sequence.tokens)) - self.first_held(computed)
        return held - sum(map(self.pool.in_use, self._cached_blocks(sequence, hits)))

    def open_table(self, sequence: Sequence, hits: int) -> list[int]:
        """A table that shares the cached blocks of a prefix that `match` found."""
        blocks = self._cached_blocks(sequence, hits)
        for block in blocks:
            self.pool.share(block)
        if self.window:
            self._kept[sequence] = self._worth_keeping(sequence, hits)
        return [NO_BLOCK] * (hits - len(blocks)) + blocks

    def missing(self, sequence: Sequence, length: int) -> int:
        """The blocks that its table lacks to reach `length`, or as far as a window is held ahead."""
        return self._table_length(sequence.computed, length) - len(sequence.tables[self._index])

    def extend(self, sequence: Sequence, count: int) -> None:
        sequence.tables[self._index].extend(self.pool.allocate() for _ in range(count))

    def commit(self, sequence: Sequence, before: int) -> None:
        """Publishes the blocks that were filled since `before`, and lets go of those that have passed."""
        table = sequence.tables[self._index]
        for index in range(before // BLOCK_SIZE, sequence.computed // BLOCK_SIZE):
            self.pool.publish(table[index], sequence.tokens.key(index))
        for index in range(self.first_held(before), self.first_held(sequence.computed)):
            keep = self.keeps(sequence, index)
            self.pool.release([table[index]], keep)
            table[index] = NO_BLOCK
            if not keep:
                self._dropped.add(sequence.tokens.key(index))

    def publish_prefix(self, sequence: Sequence, length: int) -> None:
        """Lets others resume after so many tokens, even within a block. Their window must still be held."""
        index, filled = divmod(length, BLOCK_SIZE)
        if filled:
            self.pool.publish(sequence.tables[self._index][index], sequence.tokens.prefix_key(length))
        if self.window:
            self._kept[sequence].append(range(self.first_held(length), blocks_for(length)))

    def release(self, sequence: Sequence, keep: bool, faulty: bool) -> None:
        """Closes its table. Unless `keep`, nothing that only it used stays in the cache."""
        first = self.first_held(sequence.computed)
        blocks = sequence.tables[self._index][first:]
        if faulty:
            for block in blocks:
                self.pool.unpublish(block)
        self.pool.release(blocks, keep)
        for kept in self._kept.pop(sequence, ()):
            if not keep:
                for index in range(kept.start, min(kept.stop, first)):
                    self.pool.discard(sequence.tokens.key(index))

    def first_held(self, computed: int) -> int:
        """Rounds down to a block's start, which is where a sequence resumes from the cache."""
        return first_visible_block(computed - computed % BLOCK_SIZE, self.window)

    def keeps(self, sequence: Sequence, index: int) -> bool:
        """Whether a block of a running sequence stays cached once its window has passed it."""
        return not self.window or any(index in kept for kept in self._kept[sequence])

    def _table_length(self, computed: int, length: int) -> int:
        if not self.window:
            return blocks_for(length)
        return min(blocks_for(length), self.first_held(computed) + self._peak)

    def _cached_blocks(self, sequence: Sequence, hits: int) -> list[int]:
        indices = range(self.first_held(hits * BLOCK_SIZE), hits)
        return [self.pool.block_of(sequence.tokens.key(index)) for index in indices]

    def _worth_keeping(self, sequence: Sequence, hits: int) -> list[range]:
        """The windows before its cache hit, before its last known branch, and before its prompt's end."""

        def windows_before(start: int, end: int) -> range:
            return range(self.first_held(max(0, start)), end // BLOCK_SIZE)

        hit = hits * BLOCK_SIZE
        branch = self._longest_seen(sequence, hits) * BLOCK_SIZE
        return [
            windows_before(hit, hit),
            windows_before(branch, branch),
            windows_before(sequence.prompt_length - BRANCH_SLACK, sequence.prompt_length),
        ]

    def _longest_seen(self, sequence: Sequence, hits: int) -> int:
        """The longest prefix that an earlier sequence computed, even if it cannot be reused."""
        for index in reversed(range(hits, sequence.first_output // BLOCK_SIZE)):
            key = sequence.tokens.key(index)
            if key in self._dropped or key in self.pool:
                return index + 1
        return hits
