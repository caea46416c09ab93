"""The scheduler, without weights."""

import itertools
import random

import pytest

from elinvar.backend.base import BLOCK_SIZE
from elinvar.engine.cache.block_pool import BlockPool
from elinvar.engine.scheduling.pacer import TARGET_PAUSE, Pacer
from elinvar.engine.scheduling.scheduler import Scheduler
from elinvar.engine.sequence import Sequence
from elinvar.request.options import EngineOptions

SECONDS_PER_TOKEN = 0.001


class Rig:
    """Plays the model's part, and checks that each block holds what its readers expect."""

    def __init__(self, blocks=1000, **options):
        self.pool = BlockPool(blocks, max_idle=blocks)
        self.scheduler = Scheduler(EngineOptions(**options), self.pool, Pacer(parity=1e9))
        self.computed = 0
        self.emitted = {}
        self.steps = 0
        self._stored = {}
        self._ids = itertools.count(1)

    def add(self, prompt, new_tokens=1, client=0):
        request_id = next(self._ids)
        prompt = [request_id] * prompt if isinstance(prompt, int) else list(prompt)
        sequence = Sequence(request_id, prompt, len(prompt), len(prompt) + new_tokens, client=client)
        self.scheduler.add(sequence)
        self.emitted[sequence] = []
        return sequence

    def step(self):
        plan = self.scheduler.schedule()
        assert plan
        tokens = sum(work.count for work in plan)
        self.scheduler.observe(plan, tokens * SECONDS_PER_TOKEN)
        self.computed += tokens
        self.steps += 1
        for work in plan:
            self._compute(work)
        return tokens

    def finish(self):
        while self.scheduler.running or self.scheduler.waiting:
            self.step()
        assert self.pool.used == 0

    def _compute(self, work):
        sequence = work.sequence
        for position in range(work.start + work.count):
            place = (sequence.blocks[position // BLOCK_SIZE], position % BLOCK_SIZE)
            if position >= work.start:
                self._stored[place] = (position, sequence.tokens[position])
            elif position % 13 == 0:
                assert self._stored[place] == (position, sequence.tokens[position])
        self.scheduler.advance(sequence, work.count)
        if not sequence.remaining:
            sequence.tokens.append(-sequence.request_id)
            self.emitted[sequence].append(self.steps)
            if len(sequence.tokens) == sequence.max_length:
                self.scheduler.remove(sequence)


def every_step(steps):
    return steps == list(range(steps[0], steps[0] + len(steps)))


def test_f4_a_common_prompt_is_computed_once_and_its_streams_interleave():
    rig = Rig()
    streams = [rig.add(range(3000), 40) for _ in range(4)]
    rig.finish()
    assert rig.computed < 3000 + 4 * (BLOCK_SIZE + 40)
    firsts = [rig.emitted[stream][0] for stream in streams]
    assert max(firsts) - min(firsts) <= 2
    assert all(every_step(rig.emitted[stream]) for stream in streams)


def test_f4_a_stream_keeps_its_pace_while_long_prompts_are_read():
    rig = Rig()
    first, *others = [rig.add(3000, 200) for _ in range(4)]
    while not rig.emitted[first]:
        rig.step()
    sizes = [rig.step() for _ in range(60)]
    assert every_step(rig.emitted[first]) and len(rig.emitted[first]) == 61
    assert all(0.9 * TARGET_PAUSE <= size * SECONDS_PER_TOKEN <= 1.01 * TARGET_PAUSE for size in sizes)
    assert rig.emitted[others[0]] and not rig.emitted[others[2]]


def test_f4_fair_prompts_begin_together():
    rig = Rig(prefill_policy="fair")
    streams = [rig.add(3000, 40) for _ in range(4)]
    rig.finish()
    firsts = [rig.emitted[stream][0] for stream in streams]
    assert max(firsts) - min(firsts) <= 3


def test_a_short_prompt_overtakes_a_long_one():
    rig = Rig()
    long = rig.add(5000)
    rig.step()
    short = rig.add(20)
    rig.step()
    assert rig.emitted[short] and not rig.emitted[long]


def test_a_long_prompt_that_is_mostly_cached_counts_as_short():
    rig = Rig(max_num_batched_tokens=64)
    rig.add(range(2000))
    rig.finish()
    medium, follow_up = rig.add(500), rig.add(range(2010))
    rig.finish()
    assert rig.emitted[follow_up] < rig.emitted[medium]


@pytest.mark.parametrize("policy", ["shortest", "fair"])
@pytest.mark.parametrize("blocks", [1000, 34])
def test_a_flood_of_short_prompts_starves_no_long_one(blocks, policy):
    rig = Rig(blocks, max_num_batched_tokens=64, prefill_policy=policy)
    rig.add(60, 5)
    rig.step()
    long = rig.add(1000)
    for _ in range(1500):
        if len(rig.scheduler.waiting) < 5:
            rig.add(60, 5)
        rig.step()
    assert rig.emitted[long]


@pytest.mark.parametrize("seed", range(30))
def test_random_traffic_always_finishes_and_leaks_nothing(seed):
    rng = random.Random(seed)
    limit = rng.choice([1, 7, 100])
    policy, caching = rng.choice(["shortest", "fair"]), rng.random() < 0.7
    rig = Rig(
        rng.choice([6, 9, 40]),
        max_num_batched_tokens=limit,
        prefill_policy=policy,
        enable_prefix_caching=caching,
    )
    cancelled = set()
    for _ in range(40):
        rig.add(
            [*range(rng.choice([0, 40, 100])), *[rng.randrange(3)] * rng.randint(1, 40)],
            rng.randint(1, 50),
            client=rng.randrange(4),
        )
        while (live := [*rig.scheduler.running, *rig.scheduler.waiting]) and rng.random() < 0.8:
            assert rig.step() <= limit
            if rng.random() < 0.03:
                cancelled.add(victim := rng.choice(live))
                rig.scheduler.remove(victim)
    rig.finish()
    assert all(len(sequence.tokens) == sequence.max_length for sequence in rig.emitted.keys() - cancelled)


@pytest.mark.parametrize("limits", [{"max_num_seqs": 8}, {"blocks": 40}])
def test_a_client_with_many_samples_makes_room_for_another(limits):
    rig = Rig(**limits)
    for _ in range(100):
        rig.add(range(10), 500, client=1)
    for _ in range(20):
        rig.step()
    newcomer = rig.add(100, 5, client=2)
    for _ in range(15):
        rig.step()
    assert len(rig.emitted[newcomer]) == 5


def test_old_idle_blocks_are_reused_before_new_memory_is_touched():
    pool = BlockPool(100, max_idle=3)
    for key in range(50):
        block = pool.allocate()
        pool.publish(block, bytes([key]))
        pool.release([block], keep=True)
        assert block <= 3
    assert pool.find(bytes([49])) is not None and pool.find(bytes([0])) is None
