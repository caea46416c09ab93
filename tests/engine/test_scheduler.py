"""The scheduler, without weights."""

import cProfile
import pstats
import random

import pytest

from elinvar.backend.base import BLOCK_SIZE
from elinvar.engine.scheduling import scheduler
from elinvar.engine.scheduling.pacer import TARGET_PAUSE
from elinvar.engine.speculation.ngram import NgramProposer
from tests.support.scheduling import SECONDS_PER_TOKEN, Rig


def every_step(steps):
    return steps == list(range(steps[0], steps[0] + len(steps)))


@pytest.mark.parametrize("windows", [(0,), (0, 100), (100,)], ids=str)
def test_a_common_prompt_is_computed_once_and_its_streams_interleave(windows):
    rig = Rig(windows=windows)
    streams = [rig.add(range(3000), 40) for _ in range(4)]
    rig.finish()
    assert rig.computed < 3000 + 4 * (BLOCK_SIZE + 40)
    firsts = [rig.emitted[stream][0] for stream in streams]
    assert max(firsts) - min(firsts) <= 2
    assert all(every_step(rig.emitted[stream]) for stream in streams)


def test_a_stream_keeps_its_pace_while_long_prompts_are_read():
    rig = Rig()
    first, *others = [rig.add(3000, 200) for _ in range(4)]
    while not rig.emitted[first]:
        rig.step()
    sizes = [rig.step() for _ in range(60)]
    assert every_step(rig.emitted[first]) and len(rig.emitted[first]) == 61
    assert all(0.9 * TARGET_PAUSE <= size * SECONDS_PER_TOKEN <= 1.01 * TARGET_PAUSE for size in sizes)
    assert rig.emitted[others[0]] and not rig.emitted[others[2]]


def test_fair_prompts_begin_together():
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


@pytest.mark.parametrize("windows", [(0,), (0, 100)], ids=str)
def test_a_long_prompt_that_is_mostly_cached_counts_as_short(windows):
    rig = Rig(windows=windows, max_num_batched_tokens=64)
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


@pytest.mark.parametrize("windows", [(0,), (0, 9), (40,), (0, 33, 64)], ids=str)
@pytest.mark.parametrize("seed", range(30))
def test_random_traffic_always_finishes_and_leaks_nothing(seed, windows):
    rng = random.Random(seed)
    limit = rng.choice([1, 7, 100])
    options = {
        "max_num_batched_tokens": limit,
        "prefill_policy": rng.choice(["shortest", "fair"]),
        "enable_prefix_caching": rng.random() < 0.7,
    }
    # The smallest pools hold just one sequence.
    sizes = [min(6, peak) + rng.choice([0, 3, 34]) for peak in Rig(windows=windows, **options).peaks]
    rig = Rig(sizes, windows, rng.choice([None, NgramProposer()]), **options)
    plain = set()
    for _ in range(40):
        prompt = [*range(rng.choice([0, 40, 100])), *[rng.randrange(3)] * rng.randint(1, 40)]
        if rng.random() < 0.2:
            rig.add(prompt, rng.randint(1, 5), submission=rng.randrange(4), children=2)
        else:
            plain.add(rig.add(prompt, rng.randint(1, 50), submission=rng.randrange(4)))
        while (live := [*rig.scheduler.running, *rig.scheduler.waiting]) and rng.random() < 0.8:
            assert rig.step() <= limit
            if rng.random() < 0.03:
                cancelled = rng.choice(live)
                plain.discard(cancelled)
                rig.scheduler.remove(cancelled)
    rig.finish()
    assert all(len(sequence.tokens) == sequence.max_length for sequence in plain)


@pytest.mark.parametrize("windows", [(0,), (0, 20)], ids=str)
def test_children_copy_their_parents_tail_and_compute_one_token_each(windows):
    rig = Rig(windows=windows)
    rig.add(range(100), 6, children=3)
    rig.finish()
    assert rig.computed == 100 + 5 * 3
    assert rig.copied == 5 * 3 * len(windows)


@pytest.mark.parametrize("limits", [{"max_num_seqs": 8}, {"blocks": 40}])
def test_a_submission_with_many_samples_makes_room_for_another(limits):
    rig = Rig(**limits)
    for _ in range(100):
        rig.add(range(10), 500, submission=1)
    for _ in range(20):
        rig.step()
    newcomer = rig.add(100, 5, submission=2)
    for _ in range(15):
        rig.step()
    assert len(rig.emitted[newcomer]) == 5


def steps_to_first_token(rig):
    for _ in range(10):
        rig.step()
    newcomer = rig.add(100, 5, submission=-1)
    arrival = rig.steps
    while not rig.emitted[newcomer]:
        rig.step()
    return rig.emitted[newcomer][0] - arrival


@pytest.mark.parametrize("policy", ["shortest", "fair"])
@pytest.mark.parametrize("blocks", [2000, 100])
@pytest.mark.parametrize(
    ("count", "prompt", "children"),
    [(2000, 10, 0), (500, 400, 0), (1000, range(300), 0), (16, 10, 256)],
    ids=["short prompts", "long prompts", "samples", "beams"],
)
def test_a_small_request_starts_soon_beside_a_large_one(count, prompt, children, blocks, policy):
    rig = Rig(blocks, prefill_policy=policy)
    for _ in range(count):
        rig.add(prompt, 200, submission=1, children=children)
    assert steps_to_first_token(rig) <= 12


@pytest.mark.parametrize("submissions", [1, 4096])
@pytest.mark.parametrize("limits", [{"max_num_seqs": 8}, {"blocks": 40}], ids=str)
def test_a_deep_queue_adds_no_work_to_a_step(limits, submissions):
    def calls_in_steps(waiting):
        rig = Rig(**limits)
        for index in range(waiting):
            rig.add(40, 500, submission=index % submissions)
        for _ in range(20):
            rig.step()
        with cProfile.Profile() as profile:
            for _ in range(8):
                rig.scheduler.schedule()
        return pstats.Stats(profile).total_calls

    assert calls_in_steps(4096) <= 1.1 * calls_in_steps(100)


def test_a_deep_queue_still_starts_with_the_shortest_prompt():
    rig = Rig(max_num_seqs=1)
    lengths = random.Random(0).sample(range(20, 320), 300)
    sequences = [rig.add(length, submission=length % 7) for length in lengths]
    for _ in range(3):
        rig.step()
    assert sorted(sequence.prompt_length for sequence in sequences if rig.emitted[sequence]) == [20, 21, 22]


def test_a_submission_that_would_slow_the_steps_takes_turns_while_another_runs():
    rig = Rig()
    rig.seconds_per_token = TARGET_PAUSE / 40
    samples = [rig.add(5, 400, submission=1) for _ in range(200)]
    assert [rig.step() for _ in range(40)][-1] == 200
    stream = rig.add(5, 30, submission=2)
    rig.step()
    before = [len(sample.tokens) for sample in samples]
    sizes = [rig.step() for _ in range(25)]
    assert all(35 <= size <= 41 for size in sizes[3:])
    assert every_step(rig.emitted[stream]) and len(rig.emitted[stream]) == 26
    assert {len(sample.tokens) - length for sample, length in zip(samples, before, strict=True)} <= {4, 5}
    assert [rig.step() for _ in range(10)][-1] == 200


def test_submissions_of_one_size_are_not_held_back():
    rig = Rig()
    rig.seconds_per_token = TARGET_PAUSE
    for index in range(120):
        rig.add(5, 400, submission=index % 2)
    assert [rig.step() for _ in range(60)][-1] == 120


def test_samples_of_a_long_prompt_are_admitted_a_few_at_a_time(monkeypatch):
    monkeypatch.setattr(scheduler, "_MAX_MATCHED_TOKENS", 10 * 320)
    rig = Rig()
    rig.cached_tokens(range(321))
    for _ in range(25):
        rig.add(range(321), 9)
    assert [rig.step() for _ in range(4)] == [10, 20, 25, 25]


def test_a_preempted_sample_that_does_not_fit_holds_up_no_other_submission():
    rig = Rig(blocks=24)
    for _ in range(2):
        rig.add(340, 400, submission=1)
    while not rig.scheduler.stats.preemptions:
        rig.step()
    assert steps_to_first_token(rig) <= 2
