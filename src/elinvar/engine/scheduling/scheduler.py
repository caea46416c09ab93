"""Decides which tokens each step computes. It knows nothing of weights, sampling or text."""

import itertools
from collections import Counter
from dataclasses import dataclass, field

from elinvar.backend.base import BLOCK_SIZE, Span
from elinvar.engine.cache.block_pool import BlockPool
from elinvar.engine.scheduling.pacer import MIN_SLICE, Pacer
from elinvar.engine.sequence import Sequence
from elinvar.engine.speculation.ngram import MAX_DRAFT
from elinvar.request.events import Stats
from elinvar.request.options import EngineOptions

# Every scored prompt token needs a row of logits, which is up to a megabyte.
_MAX_SCORED = 96
# In one step of this many the oldest prompt goes first, so that short ones cannot starve it.
_OLDEST_EVERY = 4
# Drafts fill a step up to this many rows. Beyond it a row is no longer nearly free.
_DRAFT_ROWS = MAX_DRAFT + 1


@dataclass(slots=True)
class ScheduledChunk:
    """`count` tokens of a sequence from `start` on, and then a guess at the tokens after them."""

    sequence: Sequence
    start: int
    count: int
    draft: list[int] = field(default_factory=list)

    def span(self) -> Span:
        sequence, end = self.sequence, self.start + self.count
        outputs = max(0, end - max(self.start, sequence.first_output)) + len(self.draft)
        return Span(sequence.tokens[self.start : end] + self.draft, self.start, outputs, [sequence.blocks])


class Scheduler:
    """Each step gives every decoding sequence its token, and spends what is left on prompts.

    A sequence is admitted with blocks for all its tokens, so one that has begun can always reach
    its next token. Any one sequence must fit the pool alone.
    """

    def __init__(self, options: EngineOptions, pool: BlockPool, pacer: Pacer) -> None:
        self.waiting: dict[Sequence, None] = {}
        self.running: dict[Sequence, None] = {}
        self.stats = Stats(total_blocks=pool.size)
        self.copies: list[tuple[int, int]] = []
        """Blocks to copy, in order, before the last plan runs."""
        self._options = options
        self._max_running = min(options.max_num_seqs, options.max_num_batched_tokens)
        self._pool = pool
        self._pacer = pacer
        self._clock = itertools.count(1)
        self._prompt_steps = 0
        self._next_to_admit: Sequence | None = None

    def add(self, sequence: Sequence) -> None:
        sequence.arrival = next(self._clock)
        self.waiting[sequence] = None
        self._count()

    def remove(self, sequence: Sequence, faulty: bool = False, for_children: bool = False) -> None:
        """A faulty sequence leaves nothing in the cache, and one with children leaves everything."""
        if for_children and len(sequence.tokens) % BLOCK_SIZE:
            self._pool.publish(sequence.blocks[-1], sequence.tail_key)
        if faulty:
            for block in sequence.blocks:
                self._pool.unpublish(block)
        self._pool.release(sequence.blocks, keep=for_children or self._options.enable_prefix_caching)
        sequence.blocks, sequence.computed = [], 0
        self.running.pop(sequence, None)
        self.waiting.pop(sequence, None)
        self._count()

    def forget_tail(self, key: bytes) -> None:
        self._pool.discard(key)

    def schedule(self) -> list[ScheduledChunk]:
        """Never empty while there is a sequence."""
        self.copies = []
        if self.waiting and self.running:
            self._share_fairly()
        decodes = self._schedule_decodes()
        prompts = self._schedule_prompts(decodes) if self.waiting or len(decodes) < len(self.running) else []
        if self._options.speculate and not prompts:
            self._add_drafts(decodes)
        self.stats.steps += 1
        self.stats.mixed_steps += bool(decodes and prompts)
        self._count()
        return decodes + prompts

    def advance(self, sequence: Sequence, count: int) -> None:
        """Notes that `count` more of its tokens are in the cache, and offers the blocks they filled."""
        before, sequence.computed = sequence.computed, sequence.computed + count
        for index in range(before // BLOCK_SIZE, sequence.computed // BLOCK_SIZE):
            self._pool.publish(sequence.blocks[index], sequence.key(index))

    def observe(self, plan: list[ScheduledChunk], seconds: float) -> None:
        if sum(work.count for work in plan if work.count > 1) >= MIN_SLICE:
            self._pacer.observe(self._cost(plan), seconds)

    def _share_fairly(self) -> None:
        """Takes a place from the client with the most, for one that has far fewer and cannot get in."""
        places = Counter(sequence.client for sequence in self.running)
        ((richest, most),) = places.most_common(1)
        if most < 2:
            return
        poorest = min(self.waiting, key=lambda sequence: places[sequence.client])
        if places[poorest.client] + 2 <= most and not self._fits(poorest, self._hits(poorest)):
            self._preempt(max((s for s in self.running if s.client == richest), key=lambda s: s.arrival))

    def _schedule_decodes(self) -> list[ScheduledChunk]:
        plan = []
        for sequence in list(self.running):
            if sequence.remaining != 1 or not sequence.blocks:
                continue
            while sequence.blocks and not self._grow(sequence, len(sequence.tokens)):
                self._preempt(max(self.running, key=lambda other: other.arrival))
            plan.append(ScheduledChunk(sequence, sequence.computed, 1))
        return [work for work in plan if work.sequence.blocks]

    def _schedule_prompts(self, decodes: list[ScheduledChunk]) -> list[ScheduledChunk]:
        tokens = self._options.max_num_batched_tokens - len(decodes)
        work_left = self._pacer.budget() - self._cost(decodes)
        # However slow decoding is, prompts get about half of the step.
        floor = max(MIN_SLICE, len(decodes))
        scored = _MAX_SCORED
        reading = [sequence for sequence in self.running if sequence.remaining > 1]
        candidates = self._in_order(reading)
        turn = (
            max(MIN_SLICE, tokens // max(1, len(candidates)))
            if self._options.prefill_policy == "fair"
            else tokens
        )

        plan: list[ScheduledChunk] = []
        admitting = True
        for sequence in candidates:
            if tokens <= 0 or (decodes and floor <= 0 and work_left < 1):
                break
            if sequence.is_scoring and scored <= 0:
                continue
            if sequence in self.waiting:
                if (
                    not admitting
                    or self._next_to_admit not in (None, sequence)
                    or self._follows(sequence, reading)
                ):
                    continue
                if not (admitting := self._admit(sequence)):
                    continue
                reading.append(sequence)
            count = min(sequence.remaining, tokens, turn, scored if sequence.is_scoring else tokens)
            if decodes:
                count = min(count, max(1, floor, self._pacer.tokens_within(sequence.computed, work_left)))
            plan.append(ScheduledChunk(sequence, sequence.computed, count))
            sequence.last_turn = next(self._clock)
            tokens, floor, scored = tokens - count, floor - count, scored - count * sequence.is_scoring
            work_left -= self._pacer.work(sequence.computed, count)
        self._prompt_steps += bool(plan)
        return plan

    def _in_order(self, reading: list[Sequence]) -> list[Sequence]:
        """Clients with few places come first, then preempted streams, which someone sees stand still."""
        candidates = [*reading, *self.waiting] if len(self.running) < self._max_running else list(reading)
        places = Counter(sequence.client for sequence in self.running)
        by_policy = (lambda s: s.last_turn) if self._options.prefill_policy == "fair" else self._unread
        candidates.sort(key=lambda s: (max(1, places[s.client]), not s.is_streaming, by_policy(s), s.arrival))
        if self._next_to_admit not in self.waiting:
            self._next_to_admit = None
        if candidates and self._prompt_steps % _OLDEST_EVERY == _OLDEST_EVERY - 1:
            fewest = min((places[s.client] for s in candidates if not s.blocks), default=0)
            oldest = min(
                (s for s in candidates if s.blocks or places[s.client] == fewest), key=lambda s: s.arrival
            )
            candidates.insert(0, candidates.pop(candidates.index(oldest)))
            if oldest in self.waiting:
                # Freed blocks are now kept for it, or small prompts would take them for ever.
                self._next_to_admit = oldest
        return candidates

    def _unread(self, sequence: Sequence) -> int:
        """An estimate for waiting sequences, which costs one look-up a step."""
        if sequence.blocks:
            return sequence.remaining
        sequence.known_hits += len(self._hits(sequence, sequence.known_hits))
        return len(sequence.tokens) - sequence.known_hits * BLOCK_SIZE

    def _hits(self, sequence: Sequence, first: int = 0) -> list[int]:
        hits = []
        for index in range(first, sequence.first_output // BLOCK_SIZE):
            if (block := self._pool.find(sequence.key(index))) is None:
                break
            hits.append(block)
        return hits

    def _follows(self, sequence: Sequence, reading: list[Sequence]) -> bool:
        """Whether another sequence is about to compute the next block that this one needs."""
        index = len(self._hits(sequence))
        end = (index + 1) * BLOCK_SIZE
        return end < len(sequence.tokens) and any(
            other.computed < end <= len(other.tokens) and other.key(index) == sequence.key(index)
            for other in reading
        )

    def _fits(self, sequence: Sequence, hits: list[int]) -> bool:
        needed = _blocks_for(len(sequence.tokens)) - sum(map(self._pool.in_use, hits))
        # A spare block for each running sequence keeps the newcomer from being preempted at once.
        return len(self.running) < self._max_running and needed + len(self.running) <= self._pool.free

    def _admit(self, sequence: Sequence) -> bool:
        hits = self._hits(sequence)
        if not self._fits(sequence, hits):
            return False
        for block in hits:
            self._pool.share(block)
        sequence.blocks, sequence.computed = hits, len(hits) * BLOCK_SIZE
        tail = self._pool.find(sequence.parent_tail) if sequence.parent_tail else None
        self._grow(sequence, len(sequence.tokens))
        if tail is not None and sequence.remaining <= BLOCK_SIZE:
            self.copies.append((tail, sequence.blocks[-1]))
            sequence.computed = len(sequence.tokens) - 1
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
            self.stats.cached_tokens += sequence.computed
        del self.waiting[sequence]
        self.running[sequence] = None
        if self._next_to_admit is sequence:
            self._next_to_admit = None
        return True

    def _add_drafts(self, decodes: list[ScheduledChunk]) -> None:
        rows = min(_DRAFT_ROWS, self._options.max_num_batched_tokens) - len(decodes)
        for work in decodes:
            sequence = work.sequence
            limit = min(rows, sequence.max_length - len(sequence.tokens) - 1)
            if sequence.drafter and limit > 0:
                draft = sequence.drafter.propose(sequence.tokens, limit)
                if self._grow(sequence, len(sequence.tokens) + len(draft)):
                    work.draft, rows = draft, rows - len(draft)

    def _grow(self, sequence: Sequence, length: int) -> bool:
        missing = _blocks_for(length) - len(sequence.blocks)
        if missing > self._pool.free:
            return False
        for _ in range(missing):
            sequence.blocks.append(self._pool.allocate())
        return True

    def _preempt(self, sequence: Sequence) -> None:
        """Its tokens are its whole state, so its keys and values are simply computed again."""
        self.remove(sequence)
        sequence.known_hits = 0
        self.waiting[sequence] = None
        self.stats.preemptions += 1

    def _cost(self, plan: list[ScheduledChunk]) -> float:
        return sum(self._pacer.work(work.start, work.count) for work in plan)

    def _count(self) -> None:
        stats = self.stats
        stats.running, stats.waiting, stats.used_blocks = (
            len(self.running),
            len(self.waiting),
            self._pool.used,
        )


def _blocks_for(length: int) -> int:
    return -(-length // BLOCK_SIZE)
