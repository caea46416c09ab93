"""Decides which tokens each step computes. It knows nothing of weights, sampling or text."""

import itertools
from collections import Counter

from elinvar.engine.cache.manager import CacheManager
from elinvar.engine.scheduling.batch import Batch, ScheduledChunk
from elinvar.engine.scheduling.pacer import MIN_SLICE, Pacer
from elinvar.engine.sequence import Sequence
from elinvar.engine.speculation.proposer import Proposer
from elinvar.request.events import Stats
from elinvar.request.options import EngineOptions

# Prompt tokens in a step that may each get a row of logits, which is up to a megabyte.
_MAX_PROMPT_OUTPUTS = 96
# In one prefill step of this many the oldest prompt goes first, so that short ones cannot starve it.
_OLDEST_EVERY = 4
# Drafts fill a step up to this many rows. Beyond it a row is no longer nearly free.
_DRAFT_ROWS = 12


class Scheduler:
    """Each step gives every decoding sequence its token, and spends what is left on prefill.

    A sequence is admitted with room for all its tokens. When the cache runs out all the same, the
    newest sequence is preempted, so the oldest always reaches its next token.
    """

    def __init__(
        self, options: EngineOptions, cache: CacheManager, pacer: Pacer, proposer: Proposer | None = None
    ) -> None:
        self.waiting: dict[Sequence, None] = {}
        self.running: dict[Sequence, None] = {}
        self._stats = Stats(total_blocks=cache.total_blocks)
        self._max_tokens = options.max_num_batched_tokens
        self._max_running = min(options.max_num_seqs, options.max_num_batched_tokens)
        self._takes_turns = options.prefill_policy == "fair"
        self._cache = cache
        self._pacer = pacer
        self._proposer = proposer
        self._clock = itertools.count(1)
        self._prefill_steps = 0
        self._next_to_admit: Sequence | None = None

    @property
    def stats(self) -> Stats:
        self._stats.running = len(self.running)
        self._stats.waiting = len(self.waiting)
        self._stats.used_blocks = self._cache.used_blocks
        return self._stats

    def add(self, sequence: Sequence) -> None:
        sequence.arrival = next(self._clock)
        self.waiting[sequence] = None

    def remove(self, sequence: Sequence, faulty: bool = False, for_children: bool = False) -> None:
        """A faulty sequence leaves nothing in the cache, and one with children leaves everything."""
        self._cache.release(sequence, faulty, for_children)
        self.running.pop(sequence, None)
        self.waiting.pop(sequence, None)

    def forget_parent(self, sequence: Sequence) -> None:
        """Notes that this sequence and its siblings have run, so their parent's tail has no more use."""
        if sequence.parent_tail:
            self._cache.forget_tail(sequence.parent_tail)

    def schedule(self) -> Batch:
        """The next step's work. It is never empty while there is a sequence."""
        if self.waiting and self.running:
            self._share_fairly()
        self._make_room()
        decodes = [
            ScheduledChunk(sequence, sequence.computed, 1)
            for sequence in self.running
            if sequence.remaining == 1
        ]
        wants_prefill = self.waiting or len(decodes) < len(self.running)
        prefills = self._schedule_prefills(decodes) if wants_prefill else []
        if not prefills:
            self._add_drafts(decodes)
        self._stats.steps += 1
        if decodes and prefills:
            self._stats.mixed_steps += 1
        return Batch(decodes + prefills, self._cache.take_copies())

    def commit(self, chunk: ScheduledChunk) -> None:
        """Notes that the model has run a chunk."""
        self._cache.commit(chunk.sequence, chunk.count)

    def append(self, chunk: ScheduledChunk, token: int) -> None:
        """Adds a sampled token. If the draft guessed it, the chunk reaches the new end too.

        The draft's row then holds exactly the logits that a later step would have computed.
        """
        chunk.sequence.tokens.append(token)
        if chunk.accepted < len(chunk.draft) and chunk.draft[chunk.accepted] == token:
            chunk.accepted += 1
            self._cache.commit(chunk.sequence, 1)

    def observe(self, batch: Batch, seconds: float) -> None:
        """Learns from a finished step: how long the model took, and how its drafts fared."""
        if sum(chunk.count for chunk in batch.chunks if chunk.count > 1) >= MIN_SLICE:
            self._pacer.observe(self._work(batch.chunks), seconds)
        if not self._proposer:
            return
        for chunk in batch.chunks:
            if chunk.draft:
                self._proposer.observe(chunk.sequence, len(chunk.draft), chunk.accepted)
                self._stats.drafted_tokens += len(chunk.draft)
                self._stats.accepted_drafts += chunk.accepted

    def _slots(self) -> Counter[int]:
        """How many sequences of each submission are running."""
        return Counter(sequence.submission for sequence in self.running)

    def _share_fairly(self) -> None:
        """Takes a slot from the submission with the most, for one that has far fewer and cannot get in."""
        slots = self._slots()
        ((richest, most),) = slots.most_common(1)
        if most < 2:
            return
        poorest = min(self.waiting, key=lambda sequence: slots[sequence.submission])
        if slots[poorest.submission] + 2 <= most and not self._fits(poorest):
            self._preempt(_newest([sequence for sequence in self.running if sequence.submission == richest]))

    def _make_room(self) -> None:
        """Gives every running sequence room for its next chunk, before any other is admitted."""
        for sequence in list(self.running):
            while sequence in self.running and not self._cache.reserve(sequence, len(sequence.tokens)):
                self._preempt(_newest(list(self.running)))

    def _schedule_prefills(self, decodes: list[ScheduledChunk]) -> list[ScheduledChunk]:
        tokens_left = self._max_tokens - len(decodes)
        work_left = self._pacer.budget() - self._work(decodes)
        outputs_left = _MAX_PROMPT_OUTPUTS
        # However slow decoding is, prefill gets about half of the step.
        guaranteed = max(MIN_SLICE, len(decodes))
        prefilling = [sequence for sequence in self.running if sequence.remaining > 1]
        candidates = self._in_order(prefilling)
        turn = max(MIN_SLICE, tokens_left // max(1, len(candidates))) if self._takes_turns else tokens_left

        chunks: list[ScheduledChunk] = []
        is_admitting = True
        for sequence in candidates:
            is_out_of_time = decodes and guaranteed <= 0 and work_left < 1
            if tokens_left <= 0 or is_out_of_time:
                break
            needs_outputs = sequence.outputs_from is not None
            if needs_outputs and outputs_left <= 0:
                continue
            if sequence in self.waiting:
                if not is_admitting or self._must_wait(sequence, prefilling):
                    continue
                if not self._admit(sequence):
                    is_admitting = False
                    continue
                prefilling.append(sequence)

            count = min(sequence.remaining, tokens_left, turn)
            if decodes:
                in_time = self._pacer.tokens_within(sequence.computed, work_left)
                count = min(count, max(1, guaranteed, in_time))
            if needs_outputs:
                count = min(count, outputs_left)
                outputs_left -= count
            chunks.append(ScheduledChunk(sequence, sequence.computed, count))
            sequence.last_turn = next(self._clock)
            tokens_left -= count
            guaranteed -= count
            work_left -= self._pacer.work(sequence.computed, count)
        if chunks:
            self._prefill_steps += 1
        return chunks

    def _in_order(self, prefilling: list[Sequence]) -> list[Sequence]:
        """The sequences that want prefill, the most deserving first."""
        candidates = list(prefilling)
        if self._has_free_slot:
            candidates += self.waiting
        slots = self._slots()

        def priority(sequence: Sequence) -> tuple[int, ...]:
            """Submissions with few slots, then preempted streams, which someone sees stand still."""
            by_policy = sequence.last_turn if self._takes_turns else self._uncached(sequence)
            return max(1, slots[sequence.submission]), not sequence.is_streaming, by_policy, sequence.arrival

        candidates.sort(key=priority)
        if self._next_to_admit not in self.waiting:
            self._next_to_admit = None
        if candidates and self._prefill_steps % _OLDEST_EVERY == _OLDEST_EVERY - 1:
            self._promote_oldest(candidates, slots)
        return candidates

    def _promote_oldest(self, candidates: list[Sequence], slots: Counter[int]) -> None:
        """Of those that wait, only the submissions with the fewest slots count."""
        fewest = min((slots[each.submission] for each in candidates if each in self.waiting), default=0)
        eligible = [each for each in candidates if each in self.running or slots[each.submission] == fewest]
        oldest = min(eligible, key=lambda sequence: sequence.arrival)
        candidates.remove(oldest)
        candidates.insert(0, oldest)
        if oldest in self.waiting:
            # Freed blocks are kept for it, or small prompts would take them for ever.
            self._next_to_admit = oldest

    def _uncached(self, sequence: Sequence) -> int:
        if sequence in self.running:
            return sequence.remaining
        return len(sequence.tokens) - self._cache.estimate_match(sequence)

    def _must_wait(self, sequence: Sequence, prefilling: list[Sequence]) -> bool:
        """Whether another is to be admitted first, or is computing a prefix that this one can share."""
        if self._next_to_admit not in (None, sequence):
            return True
        return self._cache.match_will_grow(sequence, prefilling)

    @property
    def _has_free_slot(self) -> bool:
        return len(self.running) < self._max_running

    @property
    def _spare_blocks(self) -> int:
        """One for each running sequence, which keeps a newcomer from being preempted at once."""
        return len(self.running)

    def _fits(self, sequence: Sequence) -> bool:
        return self._has_free_slot and self._cache.fits(sequence, self._spare_blocks)

    def _admit(self, sequence: Sequence) -> bool:
        """Starts a waiting sequence, if it fits."""
        if not self._has_free_slot or not self._cache.admit(sequence, self._spare_blocks):
            return False
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
            self._stats.cached_tokens += sequence.computed
        del self.waiting[sequence]
        self.running[sequence] = None
        if self._next_to_admit is sequence:
            self._next_to_admit = None
        return True

    def _add_drafts(self, decodes: list[ScheduledChunk]) -> None:
        budget = min(_DRAFT_ROWS, self._max_tokens) - len(decodes)
        if not self._proposer or budget <= 0:
            return
        chunks = [chunk for chunk in decodes if chunk.sequence.may_draft]
        drafts = self._proposer.propose([chunk.sequence for chunk in chunks], budget)
        for chunk, draft in zip(chunks, drafts, strict=True):
            if self._cache.reserve(chunk.sequence, len(chunk.sequence.tokens) + len(draft)):
                chunk.draft = draft

    def _preempt(self, sequence: Sequence) -> None:
        """Its tokens are its whole state, so its keys and values are simply computed again."""
        self.remove(sequence)
        self.waiting[sequence] = None
        self._stats.preemptions += 1

    def _work(self, chunks: list[ScheduledChunk]) -> float:
        return sum(self._pacer.work(chunk.start, chunk.count) for chunk in chunks)


def _newest(sequences: list[Sequence]) -> Sequence:
    return max(sequences, key=lambda sequence: sequence.arrival)
