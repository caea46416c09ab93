"""Recurrent state and its snapshots, without weights. The rig checks every block that a span reads."""

import random

import pytest

from elinvar.backend.base import BLOCK_SIZE
from elinvar.engine.speculation.ngram import NgramProposer
from tests.engine.test_cache import text
from tests.support.scheduling import Rig

beside_any_kv = pytest.mark.parametrize("windows", [(0,), (0, 50), (50,), ()], ids=str)
OTHER = 10**6


def hybrid(windows=(0,), blocks=2000, states=40, snapshots=16, **options):
    return Rig(blocks, windows, states=states, snapshots=snapshots, **options)


@beside_any_kv
@pytest.mark.parametrize("seed", range(10))
def test_random_traffic_reads_the_right_state_finishes_and_leaks_nothing(seed, windows):
    rng = random.Random(f"{seed} {windows}")
    options = {
        "max_num_batched_tokens": rng.choice([1, 7, 100, 100]),
        "prefill_policy": rng.choice(["shortest", "fair"]),
        "enable_prefix_caching": rng.random() < 0.8,
        "states": rng.choice([1, 2, 5, 30]),
        "snapshots": rng.choice([0, 1, 4, 20]),
    }
    sizes = [min(8, peak) + rng.choice([0, 3, 90]) for peak in Rig(windows=windows, **options).peaks]
    rig = Rig(sizes, windows, rng.choice([None, NgramProposer()]), **options)
    earlier = [text(40), text(100)]
    plain = set()
    for _ in range(25):
        stem = rng.choice(earlier)[:160]
        prompt = stem[: len(stem) - rng.choice([0, 0, 2, 30])] + [rng.randrange(3)] * rng.randint(1, 40)
        fields = {
            "submission": rng.randrange(4),
            "branch_points": tuple(sorted(rng.choices(range(len(prompt)), k=rng.randrange(4)))),
            "has_siblings": rng.random() < 0.3,
        }
        if rng.random() < 0.2:
            rig.add(prompt, rng.randint(1, 4), children=2, **fields)
        else:
            plain.add(added := rig.add(prompt, rng.randint(1, 50), **fields))
            earlier.append(added.tokens)
        while (live := [*rig.scheduler.running, *rig.scheduler.waiting]) and rng.random() < 0.85:
            rig.step(abandon=rng.random() < 0.01)
            assert len(rig.scheduler.running) <= rig.scheduler.stats.state_slots <= options["states"]
            if rng.random() < 0.03:
                ended = rng.choice(live)
                plain.discard(ended)
                rig.scheduler.remove(ended, faulty=rng.random() < 0.5)
    rig.finish()
    assert all(len(sequence.tokens) == sequence.max_length for sequence in plain)
    for parent in rig.parents:
        rig.scheduler.forget(parent)
    assert rig.state_pool.snapshots <= options["snapshots"]


@beside_any_kv
@pytest.mark.parametrize("snapshots", [2, 16])
@pytest.mark.parametrize("keeps_answers", [False, True])
def test_each_turn_resumes_where_it_leaves_the_last(windows, snapshots, keeps_answers):
    rig = hybrid(windows, snapshots=snapshots)
    history = text(700)
    starts = [500]
    shared = 0
    for turn in range(1, 9):
        generation_prompt = text(5, -OTHER)
        sequence = rig.add(history + generation_prompt, 300, branch_points=(*starts, len(history)))
        rig.finish()
        assert sequence.cached_tokens == shared
        starts.append(len(history))
        if keeps_answers:
            history = sequence.tokens[:]
            shared = len(history) - 1
        else:
            shared = len(history)
            history += text(40, turn * OTHER)
        starts.append(len(history))
        history += text(30, turn * OTHER + 100)


@beside_any_kv
@pytest.mark.parametrize("answer", [1, 10, 57, 400, 1000])
@pytest.mark.parametrize("changed", [0, 2, 8])
def test_a_completion_is_extended_with_or_without_its_answer(windows, answer, changed):
    rig = hybrid(windows)
    first = rig.add(text(300), answer)
    rig.finish()
    shared = max(298, len(first.tokens) - changed)
    assert 0.93 * shared <= rig.cached_tokens(first.tokens[:shared] + text(9, OTHER)) <= shared
    assert rig.cached_tokens(text(298) + text(9, 2 * OTHER)) == 297


@beside_any_kv
@pytest.mark.parametrize("rest", [5, 600])
def test_a_prefix_that_was_computed_twice_gets_a_snapshot(windows, rest):
    rig = hybrid(windows)
    cached = [rig.cached_tokens(text(1000) + text(rest, index * OTHER)) for index in range(1, 5)]
    assert cached == [0, 0, 992, 992]


@beside_any_kv
def test_a_system_prompt_and_a_long_document_are_reused_at_once(windows):
    rig = hybrid(windows)
    chats = [text(500) + text(300, index * OTHER) for index in (1, 2)]
    assert [rig.cached_tokens(chat, branch_points=(500, 795)) for chat in chats] == [0, 500]
    questions = [text(3000, -OTHER) + text(100, index * OTHER) for index in (1, 2)]
    assert [rig.cached_tokens(question) for question in questions] == [0, 3100 - 3100 // 16]


def test_a_long_history_gets_few_snapshots():
    rig = hybrid()
    rig.cached_tokens(text(5005), branch_points=tuple(range(100, 5001, 100)))
    assert rig.checkpoints == 5


def test_snapshots_that_a_conversation_may_return_to_outlive_its_others():
    rig = hybrid(snapshots=6)
    history = text(900)
    for _ in range(12):  # A loop of tool calls, whose thinking stays until the next question.
        sequence = rig.add([*history, 1, 2], 60, branch_points=(400, 800, 900, len(history)))
        rig.finish()
        history = sequence.tokens[:] + text(50, OTHER)
    assert rig.cached_tokens(text(900) + text(50, 2 * OTHER)) == 900


@beside_any_kv
@pytest.mark.parametrize("caching", [False, True])
def test_samples_compute_their_prompt_once(windows, caching):
    rig = hybrid(windows, enable_prefix_caching=caching)
    for _ in range(6):
        rig.add(text(1000), 10, has_siblings=True)
    rig.finish()
    assert rig.computed <= 1000 + 6 * (8 + 10)


@beside_any_kv
def test_prompts_that_arrive_together_compute_their_common_prefix_once(windows):
    rig = hybrid(windows)
    for index in range(1, 7):
        rig.add(text(1000) + text(200, index * OTHER))
    rig.finish()
    assert rig.computed == 992 + 6 * 208


@beside_any_kv
@pytest.mark.parametrize("snapshots", [0, 16])
def test_a_beam_computes_one_token_from_its_parents_state(windows, snapshots):
    rig = hybrid(windows, snapshots=snapshots)
    rig.add(text(60), 7, children=3)
    rig.finish()
    assert rig.computed == 60 + 6 * 3


def test_state_limits_how_many_run_and_snapshots_give_way():
    rig = hybrid(states=8, snapshots=8)
    for index in range(10):
        rig.cached_tokens(text(40, index * OTHER))
    assert rig.scheduler.stats.snapshots == 7
    for _ in range(20):
        rig.add(10, 12)
    assert max(rig.step() for _ in range(3)) == 60
    stats = rig.scheduler.stats
    assert (stats.running, stats.state_slots, stats.snapshots) == (6, 6, 2)
    rig.finish()
    assert not rig.scheduler.stats.preemptions


def test_no_memory_is_touched_beyond_the_running_and_the_budget():
    rig = hybrid(states=500, snapshots=5)
    for index in range(30):
        rig.cached_tokens(text(100, index * OTHER), 40)
    assert set(rig.states) == set(range(6))


def test_the_only_block_is_resumed_in_place():
    rig = hybrid(states=1, snapshots=1)
    first = rig.add(text(100), 20)
    rig.finish()
    assert rig.cached_tokens([*first.tokens, 7]) == 119


def test_a_snapshot_counts_only_with_its_keys_and_values():
    rig = hybrid(blocks=12)
    rig.cached_tokens(text(100))
    rig.cached_tokens(text(12 * BLOCK_SIZE - 1, OTHER))
    assert rig.scheduler.stats.snapshots == 2
    assert [rig.cached_tokens(text(100)) for _ in range(2)] == [0, 96]


@beside_any_kv
def test_another_salt_finds_no_snapshot(windows):
    rig = hybrid(windows)
    assert [rig.cached_tokens(text(100), salt=salt) for salt in (b"a", b"b", b"a")] == [0, 0, 97]


@beside_any_kv
def test_a_faulty_sequence_leaves_no_snapshot(windows):
    rig = hybrid(windows)
    sequence = rig.add(text(500), 200, branch_points=(100, 495))
    while len(sequence.tokens) < 600:
        rig.step()
    assert rig.scheduler.stats.snapshots == 4
    rig.scheduler.remove(sequence, faulty=True)
    assert rig.scheduler.stats.snapshots == 0


def test_a_sequence_whose_step_was_abandoned_goes_back_to_a_snapshot():
    rig = hybrid()
    sequence = rig.add(text(100), 10)
    for _ in range(5):
        rig.step()
    rig.step(abandon=True)
    assert rig.step() == 105 - 97
    rig.finish()
    assert len(sequence.tokens) == 110


def test_a_long_prompt_with_a_snapshot_counts_as_short():
    rig = hybrid(max_num_batched_tokens=64)
    rig.cached_tokens(text(2000))
    medium, follow_up = rig.add(500), rig.add(text(2010))
    rig.finish()
    assert rig.emitted[follow_up] < rig.emitted[medium]
