"""A scheduler and its cache, driven without weights."""

import itertools

from elinvar.backend.base import BLOCK_SIZE, NO_BLOCK, SampleRequest
from elinvar.engine.cache.block_pool import BlockPool
from elinvar.engine.cache.group import CacheGroup, peak_blocks
from elinvar.engine.cache.manager import CacheManager
from elinvar.engine.cache.state import StateGroups
from elinvar.engine.cache.state_pool import StatePool
from elinvar.engine.scheduling.pacer import Pacer
from elinvar.engine.scheduling.scheduler import Scheduler
from elinvar.engine.sequence import Sequence
from elinvar.engine.tokens import Tokens
from elinvar.request.options import EngineOptions

SECONDS_PER_TOKEN = 0.001
CONTEXT = 2**20


class Rig:
    """Plays the model's part, and checks that each block holds what its readers expect.

    Each of `windows` makes a cache group. `blocks` is the size of all, or a size for each.
    `states` is the number of blocks of two recurrent groups, and `snapshots` their budget.
    """

    def __init__(self, blocks=1000, windows=(0,), proposer=None, states=0, snapshots=0, **options):
        options = EngineOptions(**options)
        sizes = [blocks] * len(windows) if isinstance(blocks, int) else blocks
        self.windows = windows
        self.pools = [BlockPool(size) for size in sizes]
        self.peaks = [peak_blocks(window, options.max_num_batched_tokens, CONTEXT) for window in windows]
        groups = map(CacheGroup, itertools.count(), self.pools, windows, self.peaks)
        caching = options.enable_prefix_caching
        self.state_pool = StatePool(states, snapshots)
        state = StateGroups(2, self.state_pool, options.max_num_seqs, caching) if states else None
        self.cache = CacheManager(list(groups), caching, state)
        self.states = {}
        """For each written block of state, its contents at the positions that it can resume."""
        self.checkpoints = 0
        self.parents = []
        self.scheduler = Scheduler(options, self.cache, Pacer(break_even=1e9), proposer)
        self.seconds_per_token = SECONDS_PER_TOKEN
        self.computed = 0
        self.copied = 0
        self.emitted = {}
        self.steps = 0
        self._stored = [{} for _ in windows]
        self._children = {}
        self._ids = itertools.count(1)

    def add(self, prompt, new_tokens=1, submission=0, children=0, salt=b"", **fields):
        """With `children`, it goes on as a beam does: each token on a new sequence, in so many copies."""
        request_id = next(self._ids)
        prompt = [request_id] * prompt if isinstance(prompt, int) else list(prompt)
        sequence = Sequence(
            request_id, Tokens(prompt, salt), len(prompt), len(prompt) + new_tokens, submission, **fields
        )
        sequence.next_sample = None if children else SampleRequest
        self._children[sequence] = children
        self.scheduler.add(sequence)
        self.emitted[sequence] = []
        return sequence

    def step(self, abandon=False):
        """With `abandon`, the model runs and the scheduler never hears of it."""
        batch = self.scheduler.schedule()
        assert batch.chunks
        for group, source, target in batch.copies:
            self._stored[group][target] = list(self._stored[group][source])
            self.copied += 1
        if self.state_pool.size:
            self._check_writers(batch.spans)
        for chunk, span in zip(batch.chunks, batch.spans, strict=True):
            self._compute(chunk.sequence.tokens[: span.position] + span.tokens, span)
        if abandon:
            return 0
        tokens = sum(len(span.tokens) for span in batch.spans)
        self.computed += tokens
        self.steps += 1
        for chunk in batch.chunks:
            self.scheduler.commit(chunk)
            self._answer(chunk)
        seconds = tokens * self.seconds_per_token
        self.scheduler.observe(batch, seconds, seconds)
        return tokens

    def finish(self):
        while self.scheduler.running or self.scheduler.waiting:
            self.step()
        assert [pool.used for pool in self.pools] == [0] * len(self.pools)
        assert self.state_pool.used == 0

    def cached_tokens(self, prompt, new_tokens=1, **fields):
        """Runs one request to its end."""
        sequence = self.add(prompt, new_tokens, **fields)
        self.finish()
        return sequence.cached_tokens

    def _compute(self, tokens, span):
        # What a position holds depends on every token up to it.
        contents = list(itertools.accumulate(tokens, lambda digest, token: hash((digest, token, -token))))
        paged = len(self.windows)
        if self.state_pool.size:
            first_table, second_table = span.tables[paged:]
            assert first_table == second_table
            self._update_state(contents, span, first_table)
        for window, peak, table, stored in zip(
            self.windows, self.peaks, span.tables[:paged], self._stored, strict=True
        ):
            assert sum(block != NO_BLOCK for block in table) <= peak
            first = max(0, span.position + 1 - window) if window else 0
            for index in range(first // BLOCK_SIZE, (len(tokens) - 1) // BLOCK_SIZE + 1):
                assert table[index] != NO_BLOCK
                start = index * BLOCK_SIZE
                expected = contents[start : start + BLOCK_SIZE]
                old = min(BLOCK_SIZE, max(0, span.position - start))
                block = stored.setdefault(table[index], [])
                assert block[:old] == expected[:old]
                block[old:] = expected[old:]

    def _check_writers(self, spans):
        tables = [span.tables[-1] for span in spans]
        written = [block for table in tables for block in table[1:]]
        assert len(set(written)) == len(written)
        assert all(0 <= block < self.state_pool.size for block in written)
        assert not any(table[0] in written for table in tables if table[0] != table[-1])

    def _update_state(self, contents, span, table):
        source, *snapshots, target = table
        if span.position:
            assert self.states[source][span.position] == contents[span.position - 1]
        end = len(contents)
        assert list(span.checkpoints) == sorted(set(span.checkpoints))
        for position, block in zip(span.checkpoints, snapshots, strict=True):
            assert span.position < position <= end - span.drafts
            self.states[block] = {position: contents[position - 1]}
            self.checkpoints += 1
        self.states[target] = {at: contents[at - 1] for at in range(end - span.drafts, end + 1)}

    def _answer(self, chunk):
        sequence = chunk.sequence
        while chunk.reaches_end and sequence in self.scheduler.running:
            self.emitted.setdefault(sequence, []).append(self.steps)
            if len(sequence.tokens) + 1 == sequence.max_length:
                sequence.tokens.append(-sequence.request_id)
                self.scheduler.remove(sequence)
            elif count := self._children.get(sequence):
                self.scheduler.remove(sequence, for_children=True)
                self.parents.append(sequence)
                children = [sequence.child(token) for token in range(count)]
                self._children[children[0]] = count
                for child in children[1:]:
                    child.max_length = len(child.tokens) + 1
                for child in children:
                    self.scheduler.add(child)
            else:
                self.scheduler.append(chunk, -sequence.request_id)
