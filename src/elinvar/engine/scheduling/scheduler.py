"""Decides which tokens each step computes. It knows nothing of weights, sampling or text."""

import itertools
from collections import Counter
from collections.abc import Iterator

from elinvar.backend.base import AheadSpans, Capacity
from elinvar.backend.devices import needs_gpu
from elinvar.engine.cache.manager import CacheManager
from elinvar.engine.scheduling.allowances import Allowances, usage
from elinvar.engine.scheduling.batch import AheadBatch, Batch, ScheduledChunk
from elinvar.engine.scheduling.pacer import MIN_SLICE, Pacer
from elinvar.engine.scheduling.proposer import MAX_DRAFT, Proposer
from elinvar.engine.scheduling.waiting import Rank, WaitingQueue
from elinvar.engine.sequence import Sequence
from elinvar.request.events import Stats
from elinvar.request.options import EngineOptions

# Prompt tokens in a step that may each get a row of logits, which is up to a megabyte.
_MAX_PROMPT_OUTPUTS = 96
_MAX_PROMPT_OUTPUTS_ON_GPU = 256
# A step admits no more once it has looked up this many cached tokens, which takes some milliseconds.
_MAX_MATCHED_TOKENS = 2**19
# In one prefill step of this many the oldest prompt goes first, so that short ones cannot starve it.
_OLDEST_EVERY = 4
# Once the waiting sequences have not fitted, so many steps may run ahead before they are tried again.
# Any arrival or ending cuts that short, so only the disk or a window can have made room meanwhile.
_STEPS_BETWEEN_TRIES = 8


class Scheduler:
    """Each step gives every decoding sequence its token, and spends what is left on prefill.

    A sequence is admitted with room for all its tokens. When the cache runs out all the same, the
    newest sequence is preempted, so the oldest always reaches its next token.
    """

    def __init__(
        self, options: EngineOptions, cache: CacheManager, pacer: Pacer, proposer: Proposer | None = None
    ) -> None:
        self.running: dict[Sequence, None] = {}
        self._slots: Counter[int] = Counter()
        """How many sequences of each submission are running."""
        self.waiting = WaitingQueue(self._slots, self._rank)
        self._allowances = Allowances(self._slots, self.waiting)
        self._stats = Stats()
        self._max_tokens = options.max_num_batched_tokens
        self._max_running = min(options.max_num_seqs, options.max_num_batched_tokens)
        self._max_prompt_outputs = _max_prompt_outputs(options)
        self._takes_turns = options.prefill_policy == "fair"
        self.cache = cache
        self._pacer = pacer
        self._proposer = proposer
        self._clock = itertools.count(1)
        self._prefill_steps = 0
        self._promoted: Sequence | None = None
        """The oldest sequence, when it last went first."""
        self._next_to_admit: Sequence | None = None
        """One whose turn came when it did not fit. Freed blocks are kept for it."""
        self._latest: Batch | None = None
        self._ahead: AheadBatch | None = None
        self._steps_until_try = 0

    @property
    def stats(self) -> Stats:
        self._stats.running = len(self.running)
        self._stats.waiting = len(self.waiting)
        self.cache.report(self._stats)
        return self._stats

    def add(self, sequence: Sequence) -> None:
        sequence.arrival = next(self._clock)
        self.cache.announce(sequence)
        self.waiting.add(sequence)
        self._steps_until_try = 0

    def remove(self, sequence: Sequence, faulty: bool = False, for_children: bool = False) -> None:
        """A faulty sequence leaves nothing in the cache, and one with children leaves everything."""
        self.cache.release(sequence, faulty, for_children)
        self._steps_until_try = 0
        if self._proposer:
            self._proposer.forget(sequence)
        if sequence in self.running:
            del self.running[sequence]
            self._count_slot(sequence, -1)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def forget(self, parent: Sequence) -> None:
        """Notes that a sequence that was removed for its children will have no more of them."""
        self.cache.forget(parent)

    def schedule(self) -> Batch:
        """The next step's work. It is empty only if every sequence is waiting for its grammar or the disk."""
        self._latest = self._take_ahead() or self._schedule_anew()
        return self._latest

    def schedule_ahead(self, batch: Batch) -> AheadSpans | None:
        """The next step's spans, if it is sure to be a token for each of the batch's sequences that goes on.

        The batch has been launched and not yet committed, and chunk i samples with request i. The caller
        must launch the spans, and `schedule` then returns their step.
        """
        if batch is not self._latest or not self._may_run_ahead(len(batch.chunks)):
            return None
        if batch.repeats and isinstance(batch, AheadBatch):
            ahead = batch
            ahead.positions = [position + 1 for position in ahead.positions]
            sources = list(range(len(batch.chunks)))
        elif sources := _going_on(batch.chunks):
            chunks = [batch.chunks[source] for source in sources]
            ahead = AheadBatch([chunk.sequence for chunk in chunks], [chunk.end for chunk in chunks])
        else:
            return None
        if not (tables := self.cache.tables_ahead(ahead.sequences, ahead.positions)):
            return None
        self._ahead = ahead
        self._steps_until_try -= 1
        return AheadSpans(sources, ahead.positions, tables)

    def commit(self, chunk: ScheduledChunk) -> None:
        """Notes that the model has run a chunk."""
        self.cache.commit(chunk.sequence, chunk.count)

    def append(self, chunk: ScheduledChunk, token: int) -> None:
        """Adds a sampled token. If the draft guessed it, the chunk reaches the new end too.

        The draft's row then holds exactly the logits that a later step would have computed.
        """
        chunk.sequence.tokens.append(token)
        if chunk.draft and chunk.accepted < len(chunk.draft) and chunk.draft[chunk.accepted] == token:
            chunk.end += 1
            self.cache.commit(chunk.sequence, 1)

    def observe(self, batch: Batch, model_seconds: float, step_seconds: float) -> None:
        """Learns from a finished step: how long the model and all of it took, and how its drafts fared."""
        self._allowances.observe(batch.chunks, step_seconds)
        if sum([chunk.count for chunk in batch.chunks if chunk.count > 1]) >= MIN_SLICE:
            self._pacer.observe(self._work(batch.chunks), model_seconds)
        if not self._proposer:
            return
        self._proposer.observe(batch, model_seconds)
        for chunk in batch.chunks:
            if chunk.draft:
                self._stats.drafted_tokens += len(chunk.draft)
                self._stats.accepted_drafts += chunk.accepted
                chunk.draft = []  # Its logits are gone, so a token that comes late cannot use it.

    def _may_run_ahead(self, sequences: int) -> bool:
        """Not if the next step may have prefill or drafts, or if sequences take turns."""
        if sequences < len(self.running) or (self.waiting and self._steps_until_try <= 0):
            return False
        if self._proposer and sequences <= MAX_DRAFT:
            return False
        return not self._over_allowance()

    def _take_ahead(self) -> Batch | None:
        """The step that was launched ahead, for the sequences that have taken their tokens since."""
        batch = self._ahead
        self._ahead = None
        if not batch:
            return None
        batch.begin(self.running)
        if not batch.chunks:
            return None
        self._stats.steps += 1
        batch.copies = self.cache.begin_ahead(chunk.sequence for chunk in batch.chunks)
        return batch

    def _schedule_anew(self) -> Batch:
        self.cache.end_ahead()
        for sequence in self.cache.interrupted:
            self._preempt(sequence)
        if self.waiting and self.running:
            self._share_fairly()
        self._make_room()
        decodes = self._schedule_decodes()
        wants_prefill = self.waiting or len(decodes) < len(self.running)
        prefills = self._schedule_prefills(decodes) if wants_prefill else []
        self._steps_until_try = 0 if prefills else _STEPS_BETWEEN_TRIES
        if not prefills:
            self._add_drafts(decodes)
        if decodes or prefills:
            self._stats.steps += 1
        if decodes and prefills:
            self._stats.mixed_steps += 1
        chunks = decodes + prefills
        for chunk in chunks:
            self.cache.begin(chunk.sequence, chunk.count)
        return Batch(chunks, self.cache.take_copies())

    def _count_slot(self, sequence: Sequence, change: int) -> None:
        submission = sequence.submission
        self._slots[submission] += change
        if not self._slots[submission]:
            del self._slots[submission]
        self.waiting.slots_changed(submission)

    def _share_fairly(self) -> None:
        """Takes a slot from the submission with the most, for one that has far fewer and cannot get in."""
        ((richest, most),) = self._slots.most_common(1)
        poorest = self.waiting.oldest()
        if poorest and self._slots[poorest.submission] + 2 <= most and not self._fits(poorest):
            self._preempt(_newest([sequence for sequence in self.running if sequence.submission == richest]))
            self._next_to_admit = poorest

    def _make_room(self) -> None:
        """Gives every running sequence room for its next chunk, before any other is admitted."""
        for sequence in list(self.running):
            while sequence in self.running and not self.cache.reserve(sequence, sequence.tokens.length):
                self._preempt(_newest(list(self.running)))

    def _schedule_decodes(self) -> list[ScheduledChunk]:
        """The sequences of a submission that is over its allowance take turns."""
        decoding = [sequence for sequence in self.running if sequence.remaining == 1]
        for submission in self._over_allowance():
            own = [sequence for sequence in decoding if sequence.submission == submission]
            own.sort(key=lambda sequence: sequence.last_turn)
            allowance = int(self._allowances.of(submission))
            for sequence in own[:allowance]:
                sequence.last_turn = next(self._clock)
            resting = set(own[allowance:])
            decoding = [sequence for sequence in decoding if sequence not in resting]
        return [ScheduledChunk(sequence, sequence.computed, 1) for sequence in decoding]

    def _over_allowance(self) -> list[int]:
        return [
            submission
            for submission, count in self._slots.items()
            if count > MIN_SLICE and not self._allowances.allows_more(submission, count - 1)
        ]

    def _schedule_prefills(self, decodes: list[ScheduledChunk]) -> list[ScheduledChunk]:
        tokens_left = self._max_tokens - len(decodes)
        work_left = self._pacer.budget() - self._work(decodes)
        outputs_left = self._max_prompt_outputs
        matched = 0
        # However slow decoding is, prefill gets about half of the step.
        guaranteed = max(MIN_SLICE, len(decodes))
        prefilling = [sequence for sequence in self.running if sequence.remaining > 1]
        has_streams = len(prefilling) < len(self.running)
        used = usage(decodes)

        chunks: list[ScheduledChunk] = []
        for sequence in self._in_order(prefilling):
            is_out_of_time = has_streams and guaranteed <= 0 and work_left < 1
            if tokens_left <= 0 or is_out_of_time:
                break
            needs_outputs = sequence.outputs_from is not None
            if needs_outputs and outputs_left <= 0:
                self._pass_over(sequence)
                continue
            turn = self._turn(sequence, prefilling, len(decodes)) if self._takes_turns else tokens_left
            if sequence in self.waiting:
                if not self._try_to_admit(sequence, prefilling, used[sequence.submission]):
                    continue
                if sequence.remaining > 1:
                    prefilling.append(sequence)
                matched += sequence.computed
                if matched >= _MAX_MATCHED_TOKENS:
                    self.waiting.is_open = False

            count = min(sequence.remaining, tokens_left, turn)
            if has_streams:
                in_time = self._pacer.tokens_within(sequence.computed, work_left)
                count = min(count, max(1, guaranteed, in_time))
            if needs_outputs:
                count = min(count, outputs_left)
                outputs_left -= count
            chunks.append(ScheduledChunk(sequence, sequence.computed, count))
            sequence.last_turn = next(self._clock)
            used[sequence.submission] += sequence.weight
            tokens_left -= count
            guaranteed -= count
            work_left -= self._pacer.work(sequence.computed, count)
        self.waiting.reopen()
        if chunks:
            self._prefill_steps += 1
        return chunks

    def _turn(self, sequence: Sequence, prefilling: list[Sequence], decodes: int) -> int:
        """Its tokens under the fair policy: an even part of its submission's even part of the step."""
        prompts = Counter(each.submission for each in prefilling)
        own = prompts[sequence.submission]
        submissions = len(prompts)
        if self._has_free_slot:
            own += self.waiting.count(sequence.submission)
            not_waiting = [each for each in prompts if each not in self.waiting.submissions]
            submissions = len(not_waiting) + len(self.waiting.submissions)
        return max(MIN_SLICE, (self._max_tokens - decodes) // (submissions * own))

    def _in_order(self, prefilling: list[Sequence]) -> Iterator[Sequence]:
        """The sequences that want prefill, the most deserving first.

        The caller admits or passes over each waiting one. Every admission lowers its submission's priority,
        so submissions take turns even within a step.
        """
        running = sorted(prefilling, key=self._priority, reverse=True)
        if self._has_free_slot:
            self.waiting.rerank_some()
        self._promoted = None
        if self._prefill_steps % _OLDEST_EVERY == _OLDEST_EVERY - 1:
            oldest_waiting = self.waiting.oldest() if self._has_free_slot else None
            if eligible := _with(running, oldest_waiting):
                self._promoted = min(eligible, key=lambda sequence: sequence.arrival)
                running = [sequence for sequence in running if sequence is not self._promoted]
                yield self._promoted
        while candidates := _with(running[-1:], self._next_waiting()):
            best = min(candidates, key=self._priority)
            yield running.pop() if best in self.running else best

    def _next_waiting(self) -> Sequence | None:
        if not self.waiting.is_open or not self._has_free_slot:
            return None
        first = self.waiting.first()
        reserved = self._next_to_admit
        if not first or not reserved or reserved not in self.waiting:
            return first
        return first if self._slots[first.submission] < self._slots[reserved.submission] else reserved

    def _priority(self, sequence: Sequence) -> tuple[int, Rank]:
        rank = self.waiting.rank_of(sequence) if sequence in self.waiting else self._rank(sequence)
        return max(1, self._slots[sequence.submission]), rank

    def _rank(self, sequence: Sequence) -> Rank:
        """Preempted streams, which someone sees stand still, go before the policy's choice."""
        by_policy = sequence.last_turn if self._takes_turns else self._uncached(sequence)
        return not sequence.is_streaming, by_policy, sequence.arrival

    def _uncached(self, sequence: Sequence) -> int:
        if sequence in self.running:
            return sequence.remaining
        return len(sequence.tokens) - self.cache.estimate_match(sequence)

    def _try_to_admit(self, sequence: Sequence, prefilling: list[Sequence], used: int) -> bool:
        """Admits a waiting sequence, or else notes whom this step need not try again."""
        if not self._allowances.allows_more(sequence.submission, used):
            self._pass_over_submission(sequence)
        elif self._prefix_will_grow(sequence, prefilling):
            self._pass_over(sequence)
        elif self._admit(sequence):
            return True
        elif self._slots[sequence.submission] > self.waiting.fewest_slots:
            self._pass_over_submission(sequence)
        else:
            self.waiting.is_open = False
            if sequence is self._promoted:
                self._next_to_admit = sequence
        return False

    def _prefix_will_grow(self, sequence: Sequence, prefilling: list[Sequence]) -> bool:
        if prefilling and self.cache.match_will_grow(sequence, prefilling):
            return True
        return self.cache.awaits_disk(sequence, self._spare_blocks)

    def _pass_over_submission(self, sequence: Sequence) -> None:
        self._pass_over(sequence)
        self.waiting.pass_over_submission(sequence.submission)

    def _pass_over(self, sequence: Sequence) -> None:
        if sequence in self.waiting:
            self.waiting.pass_over(sequence)
            if sequence is self._promoted:
                self.waiting.is_open = False  # Its turn goes to those that it waits for.
        if sequence is self._next_to_admit:
            self._next_to_admit = None

    @property
    def _has_free_slot(self) -> bool:
        return len(self.running) < self._max_running

    @property
    def _spare_blocks(self) -> int:
        """One for each running sequence, which keeps a newcomer from being preempted at once."""
        return len(self.running)

    def _fits(self, sequence: Sequence) -> bool:
        return self._has_free_slot and self.cache.fits(sequence, self._spare_blocks)

    def _admit(self, sequence: Sequence) -> bool:
        """Starts a waiting sequence, if it fits."""
        if not self._has_free_slot or not self.cache.admit(sequence, self._spare_blocks):
            return False
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
            self._stats.cached_tokens += sequence.computed
        self.waiting.remove(sequence)
        self.running[sequence] = None
        self._count_slot(sequence, +1)
        if self._next_to_admit is sequence:
            self._next_to_admit = None
        return True

    def _add_drafts(self, decodes: list[ScheduledChunk]) -> None:
        budget = min(MAX_DRAFT + 1, self._max_tokens) - len(decodes)
        if not self._proposer or budget <= 0:
            return
        chunks = [chunk for chunk in decodes if chunk.sequence.next_sample]
        drafts = self._proposer.propose([chunk.sequence for chunk in chunks], budget)
        for chunk, draft in zip(chunks, drafts, strict=True):
            if self.cache.reserve(chunk.sequence, len(chunk.sequence.tokens) + len(draft)):
                chunk.draft = draft

    def _preempt(self, sequence: Sequence) -> None:
        """Its tokens are its whole state, so whatever leaves the cache is simply computed again."""
        self.remove(sequence)
        self.waiting.add(sequence)
        self._stats.preemptions += 1

    def _work(self, chunks: list[ScheduledChunk]) -> float:
        return sum(self._pacer.work(chunk.start, chunk.count) for chunk in chunks)


def largest_step(options: EngineOptions, context: int) -> Capacity:
    rows = options.max_num_batched_tokens
    spans = min(options.max_num_seqs, rows)
    return Capacity(rows, min(rows, spans + _max_prompt_outputs(options)), spans, context)


def _max_prompt_outputs(options: EngineOptions) -> int:
    return _MAX_PROMPT_OUTPUTS_ON_GPU if needs_gpu(options.device) else _MAX_PROMPT_OUTPUTS


def _going_on(chunks: list[ScheduledChunk]) -> list[int]:
    """The indices of the chunks whose next token need not be their last; none unless all sample one."""
    indices = []
    for index, chunk in enumerate(chunks):
        sequence = chunk.sequence
        if chunk.end != sequence.tokens.length or sequence.next_sample is None:
            return []
        if chunk.end + 1 < sequence.max_length:
            indices.append(index)
    return indices


def _newest(sequences: list[Sequence]) -> Sequence:
    return max(sequences, key=lambda sequence: sequence.arrival)


def _with(sequences: list[Sequence], other: Sequence | None) -> list[Sequence]:
    return [*sequences, other] if other else sequences
