"""The queue of waiting sequences. It stays sorted, so that a step reads only its head."""

import bisect
import itertools
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, KeysView
from typing import TypeAlias

from elinvar.engine.sequence import Sequence

Rank: TypeAlias = tuple[int, ...]
"""The lowest goes first. No two sequences have the same."""

_Entry: TypeAlias = tuple[Rank, Sequence]

# Ranks change as prefixes are cached. A step looks at this many again, in turns.
_RERANKED_PER_STEP = 32
# A step stops admitting once it has passed over this many.
_MAX_PASSED_OVER = 16


class WaitingQueue:
    """Knows which waiting sequence has the highest priority, and which is the oldest.

    In both orders, submissions with fewer running sequences come first. While a step is scheduled,
    sequences can be set aside. `reopen` brings them back.
    """

    def __init__(self, slots: Counter[int], rank: Callable[[Sequence], Rank]) -> None:
        """`slots` counts each submission's running sequences. Call `slots_changed` after changing it."""
        self._slots = slots
        self._rank = rank
        self._ranks: OrderedDict[Sequence, Rank] = OrderedDict()
        self._by_rank = _FairOrder(lambda submission: max(1, slots[submission]))
        self._by_age = _FairOrder(slots.__getitem__)
        self._passed_over: list[Sequence] = []
        self.is_open = True
        """Whether this step still admits."""

    def __len__(self) -> int:
        return len(self._ranks)

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self._ranks)

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._ranks

    def add(self, sequence: Sequence) -> None:
        self._ranks[sequence] = self._rank(sequence)
        self._by_rank.add(sequence, self._ranks[sequence])
        self._by_age.add(sequence, (sequence.arrival,))

    def remove(self, sequence: Sequence) -> None:
        del self._ranks[sequence]
        self._by_rank.discard(sequence)
        self._by_age.discard(sequence)

    def first(self) -> Sequence | None:
        return self._by_rank.first()

    def oldest(self) -> Sequence | None:
        """Of the submissions with the fewest running sequences."""
        return self._by_age.first()

    @property
    def submissions(self) -> KeysView[int]:
        return self._by_age.lanes.keys()

    @property
    def fewest_slots(self) -> int:
        """Of any submission that is waiting."""
        oldest = self.oldest()
        return self._slots[oldest.submission] if oldest else 0

    def count(self, submission: int) -> int:
        return len(self._by_age.lanes.get(submission, ()))

    def rank_of(self, sequence: Sequence) -> Rank:
        return self._ranks[sequence]

    def slots_changed(self, submission: int) -> None:
        if submission in self._by_age.lanes:
            self._by_rank.update(submission)
            self._by_age.update(submission)

    def rerank_some(self) -> None:
        for sequence in list(itertools.islice(self._ranks, _RERANKED_PER_STEP)):
            self._ranks.move_to_end(sequence)
            if (rank := self._rank(sequence)) != self._ranks[sequence]:
                self._ranks[sequence] = rank
                self._by_rank.discard(sequence)
                self._by_rank.add(sequence, rank)

    def pass_over(self, sequence: Sequence) -> None:
        self._by_rank.discard(sequence)
        self._passed_over.append(sequence)
        if len(self._passed_over) == _MAX_PASSED_OVER:
            self.is_open = False

    def pass_over_submission(self, submission: int) -> None:
        self._by_rank.hide(submission)

    def reopen(self) -> None:
        self.is_open = True
        self._by_rank.show_all()
        while self._passed_over:
            sequence = self._passed_over.pop()
            self._by_rank.add(sequence, self._ranks[sequence])


class _FairOrder:
    """Sequences in the order of their submissions' shares, and then of their own ranks.

    Each submission has a sorted lane, and the lanes' heads are sorted too. So a change of a share moves
    one entry, however long the lane is.
    """

    def __init__(self, share: Callable[[int], int]) -> None:
        self._share = share
        self._entries: dict[Sequence, _Entry] = {}
        self.lanes: dict[int, list[_Entry]] = {}
        self._heads: list[tuple[int, _Entry]] = []
        self._head_of: dict[int, tuple[int, _Entry]] = {}
        self._hidden: set[int] = set()

    def first(self) -> Sequence | None:
        if not self._heads:
            return None
        _, (_, sequence) = self._heads[0]
        return sequence

    def add(self, sequence: Sequence, rank: Rank) -> None:
        self._entries[sequence] = (rank, sequence)
        bisect.insort(self.lanes.setdefault(sequence.submission, []), self._entries[sequence])
        self.update(sequence.submission)

    def discard(self, sequence: Sequence) -> None:
        if entry := self._entries.pop(sequence, None):
            lane = self.lanes[sequence.submission]
            del lane[bisect.bisect_left(lane, entry)]
            if not lane:
                del self.lanes[sequence.submission]
            self.update(sequence.submission)

    def update(self, submission: int) -> None:
        """Puts the head of a submission's lane in its place."""
        if head := self._head_of.pop(submission, None):
            del self._heads[bisect.bisect_left(self._heads, head)]
        if submission in self.lanes and submission not in self._hidden:
            self._head_of[submission] = (self._share(submission), self.lanes[submission][0])
            bisect.insort(self._heads, self._head_of[submission])

    def hide(self, submission: int) -> None:
        self._hidden.add(submission)
        self.update(submission)

    def show_all(self) -> None:
        while self._hidden:
            self.update(self._hidden.pop())
