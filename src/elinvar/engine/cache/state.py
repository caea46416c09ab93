"""The recurrent state of sequences. All recurrent groups use the same block numbers.

A running sequence has one block, which each step updates in place. It starts from nothing or from a
snapshot, and leaves snapshots behind:

    tokens      [ system | history ......... | last message | generation prompt | answer ........... ]
    snapshots            ^                   ^              ^                                 ^      ^
                         at the prompt's points, and where others branched off        trailing    the end

A step that runs ahead may turn out not to be wanted. So it writes a spare block, and the two then swap.
"""

import bisect
from collections.abc import Iterable
from dataclasses import dataclass, field

from elinvar.backend.base import BLOCK_SIZE
from elinvar.engine.cache import snapshot_points
from elinvar.engine.cache.branches import Branches
from elinvar.engine.cache.state_pool import Snapshot, StatePool
from elinvar.engine.sequence import Sequence

# One block in so many is never given to a running sequence, so that a crowd can still share prefixes.
_RESERVED_ONE_IN = 4
# Of so many snapshots in the budget, one sequence at a time may have trailing ones.
_BUDGET_PER_TRAILED = 4


@dataclass(slots=True)
class _Running:
    block: int
    source: Snapshot | None
    """What its first step reads instead of `block`."""
    points: list[int]
    """Where it has yet to leave a snapshot, in order."""
    latest: int
    """The position of its last snapshot."""
    taken: list[Snapshot] = field(default_factory=list)
    """Those that it has published, and not as trailing ones."""
    pending: dict[int, int] = field(default_factory=dict)
    """By position, the blocks that the current step writes snapshots to."""


class StateGroups:
    """Lengths and positions are in tokens."""

    def __init__(self, count: int, pool: StatePool, max_running: int, prefix_caching: bool) -> None:
        self.count = count
        self.pool = pool
        self.branches = Branches()
        self.slots = min(max_running, pool.size - min(pool.budget, pool.size // _RESERVED_ONE_IN))
        """The most sequences that can run."""
        self.in_flight: dict[Sequence, None] = {}
        """Those between `begin` and `commit`, whose blocks may have any position's state."""
        self._keeps_prefixes = prefix_caching and pool.budget > 0
        self._running: dict[Sequence, _Running] = {}
        self._trailing: dict[Sequence, dict[int, Snapshot]] = {}
        """The last two snapshots within an answer, by position."""
        self._claims: dict[Sequence, Snapshot] = {}
        self._spares: dict[Sequence, int] = {}
        self._pending = 0

    @property
    def has_room(self) -> bool:
        return len(self._running) < self.slots and self.pool.free > 0

    def ask_for_snapshot(self, sequence: Sequence, hit: int, others: Iterable[Sequence]) -> bool:
        """Has one of the others leave a snapshot where the sequence parts from it, if that beats `hit`."""
        if not self.pool.budget:
            return False
        offers = [(self._parting_point(sequence, hit, other), other) for other in others]
        offers = [(point, other) for point, other in offers if point > other.computed]
        point, other = max(offers, key=lambda offer: offer[0], default=(0, sequence))
        if point < hit + BLOCK_SIZE:
            return False
        points = self._running[other].points
        if point not in points:
            bisect.insort(points, point)
        return True

    def open(self, sequence: Sequence) -> None:
        """Starts a sequence at its `computed`, which is 0 or has a snapshot. There must be room."""
        start = sequence.computed
        points = self._points(sequence)
        self._touch(sequence, [point for point in points if point < start])
        source = self.pool.find(sequence.tokens.prefix_key(start)) if start else None
        if source and not source.readers and self.pool.free == 1:
            # Its block is the only one left, so it is allocated below and updated in place.
            self.pool.evict(source)
            source = None
        if source:
            self.pool.begin_reading(source)
        ahead = snapshot_points.thinned(points, start)
        self._running[sequence] = _Running(self.pool.allocate(), source, ahead, latest=start)

    def begin(self, sequence: Sequence, end: int) -> tuple[list[int], tuple[int, ...]]:
        """The table and the checkpoints of a step that computes it up to `end`, and maybe drafts."""
        running = self._running[sequence]
        self.in_flight[sequence] = None
        source = running.source.block if running.source else running.block
        if self._keeps_prefixes and sequence.computed < sequence.prompt_length:
            for fork in self.branches.ahead(sequence, end):
                if not snapshot_points.is_served(fork, [running.latest, *running.points]):
                    bisect.insort(running.points, fork)
        if running.points or self._is_due(sequence, end):
            self._plan_snapshots(sequence, end)
        return [source, *running.pending.values(), running.block], tuple(running.pending)

    def reserve_spares(self, sequences: list[Sequence]) -> bool:
        """Gives each a spare block, unless those might take the place of snapshots."""
        lacking = [sequence for sequence in sequences if sequence not in self._spares]
        if 2 * len(self._running) + self.pool.budget > self.pool.size or len(lacking) > self.pool.empty:
            return False
        for sequence in lacking:
            self._spares[sequence] = self.pool.allocate()
        return True

    def table_ahead(self, sequence: Sequence) -> list[int]:
        """The table of the step after its current one. It has a spare block."""
        return [self._running[sequence].block, self._spares[sequence]]

    def begin_ahead(self, sequence: Sequence) -> tuple[list[int], tuple[int, ...]]:
        """`begin`, for the one token that has run through `table_ahead`."""
        running = self._running[sequence]
        source = running.block
        running.block = self._spares[sequence]
        self._spares[sequence] = source
        table, checkpoints = self.begin(sequence, sequence.computed + 1)
        table[0] = source
        return table, checkpoints

    def release_spares(self) -> None:
        while self._spares:
            self.pool.release(self._spares.popitem()[1])

    def commit(self, sequence: Sequence, before: int) -> list[int]:
        """Publishes the step's snapshots. Returns the positions since `before` that now have one."""
        running = self._running[sequence]
        self.in_flight.pop(sequence, None)
        self._end_reading(running)
        self.branches.commit(sequence, before)
        if not running.points and not running.pending:
            return []
        passed = [point for point in running.points if point <= sequence.computed]
        del running.points[: len(passed)]
        for position, block in running.pending.items():
            snapshot = self.pool.publish(block, sequence.tokens, position)
            if position in passed:
                running.taken.append(snapshot)
            else:
                self._trailing[sequence][position] = snapshot
        positions = sorted({*passed, *running.pending})
        running.latest = max([running.latest, *positions])
        self._pending -= len(running.pending)
        running.pending = {}
        return [position for position in positions if self.pool.find(sequence.tokens.prefix_key(position))]

    def release(self, sequence: Sequence, faulty: bool, for_children: bool) -> bool:
        """Takes its blocks back. Returns whether its state stays, as a snapshot at its `computed`."""
        running = self._running.pop(sequence)
        trailing = self._trailing.pop(sequence, {})
        is_sound = not faulty and sequence not in self.in_flight and not running.source
        self.in_flight.pop(sequence, None)
        self._end_reading(running)
        for block in running.pending.values():
            self.pool.release(block)
        self._pending -= len(running.pending)
        if sequence in self._spares:
            self.pool.release(self._spares.pop(sequence))
        if faulty:
            for snapshot in (*running.taken, *trailing.values()):
                self.pool.evict(snapshot)

        end = sequence.computed
        if is_sound and for_children:
            earlier = self._claims.get(sequence)
            self._claims[sequence] = self.pool.publish(running.block, sequence.tokens, end, claim=True)
            if earlier:
                self.pool.end_claim(earlier)
            return True
        self._thin_trailing(trailing, end)
        is_new = bool(trailing) or snapshot_points.is_far_enough(running.latest, end)
        stays = is_sound and self._keeps_prefixes and is_new
        # The next turn needs the prompt's last snapshot if the answer is rewritten, so that outlives the end.
        prompt_end = snapshot_points.prompt_points(sequence)[-1:] if stays else []
        self._touch(sequence, prompt_end)
        if stays:
            self.pool.publish(running.block, sequence.tokens, end)
        else:
            self.pool.release(running.block)
        self._touch(sequence, prompt_end)
        return stays

    def forget(self, parent: Sequence) -> None:
        """Notes that no more children will start from a sequence that was released for them."""
        if snapshot := self._claims.pop(parent, None):
            self.pool.end_claim(snapshot)

    def _points(self, sequence: Sequence) -> list[int]:
        if self._keeps_prefixes:
            points = snapshot_points.prompt_points(sequence)
            branch = self.branches.longest_computed(sequence, sequence.computed // BLOCK_SIZE) * BLOCK_SIZE
            if not snapshot_points.is_served(branch, [sequence.computed, *points]):
                points.append(branch)
            return points
        # Without the prefix cache only whole KV blocks outlive the sample that wrote them.
        shared = (sequence.prompt_length - 1) // BLOCK_SIZE * BLOCK_SIZE
        return [shared] if sequence.has_siblings and self.pool.budget else []

    def _parting_point(self, sequence: Sequence, hit: int, other: Sequence) -> int:
        """One of the other's points at the end of their common prefix, or else its last whole block's end."""
        # A sibling scores the prompt for both.
        is_sibling = other.request_id == sequence.request_id
        limit = min(len(sequence.tokens) - 1 if is_sibling else sequence.first_output, len(other.tokens))
        common = sequence.tokens.common_blocks(other.tokens, hit // BLOCK_SIZE, limit // BLOCK_SIZE)
        end = common * BLOCK_SIZE
        for point in reversed(self._running[other].points):
            is_near = end - BLOCK_SIZE < point <= min(limit, end + BLOCK_SIZE)
            if is_near and sequence.tokens.prefix_key(point) == other.tokens.prefix_key(point):
                return point
        return end

    def _is_due(self, sequence: Sequence, end: int) -> bool:
        """Whether it should get a trailing snapshot."""
        return (
            self._keeps_prefixes
            and sequence.prompt_length < end == sequence.tokens.length
            and snapshot_points.is_due_in_answer(self._running[sequence].latest, end)
            and (sequence in self._trailing or len(self._trailing) < self.pool.budget // _BUDGET_PER_TRAILED)
        )

    def _plan_snapshots(self, sequence: Sequence, end: int) -> None:
        running = self._running[sequence]
        positions = [point for point in running.points if point <= end]
        if not positions and self._is_due(sequence, end):
            positions = [end]
            running.latest = end
            trailing = self._trailing.setdefault(sequence, {})
            if len(trailing) > 1:
                self.pool.evict(trailing.pop(min(trailing)))
        # The last ones matter most, if there are too few blocks.
        for position in reversed(positions):
            if snapshot := self.pool.find(sequence.tokens.prefix_key(position)):
                self.pool.touch(snapshot)
            elif (block := self.pool.allocate_for_snapshot(self._pending)) is not None:
                running.pending = {position: block} | running.pending
                self._pending += 1

    def _thin_trailing(self, trailing: dict[int, Snapshot], end: int) -> None:
        """Keeps only the last that is well before the end."""
        kept = max((at for at in trailing if at <= end - snapshot_points.REWRITTEN), default=0)
        for position, snapshot in trailing.items():
            if position != kept:
                self.pool.evict(snapshot)

    def _touch(self, sequence: Sequence, positions: list[int]) -> None:
        """Refreshes the snapshots that serve these positions."""
        for position in positions:
            first_block = max(0, position // BLOCK_SIZE - 1)
            found = self.pool.latest(sequence.tokens, position, first_block)
            if found and (snapshot := self.pool.find(sequence.tokens.prefix_key(found))):
                self.pool.touch(snapshot)

    def _end_reading(self, running: _Running) -> None:
        if running.source:
            self.pool.end_reading(running.source)
            running.source = None
