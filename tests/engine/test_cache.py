"""The cache manager and its groups, without weights."""

import pytest

from elinvar.backend.base import BLOCK_SIZE, NO_BLOCK
from elinvar.engine.cache.block_pool import BlockPool
from elinvar.engine.cache.group import BRANCH_SLACK
from tests.support.scheduling import Rig

WINDOW = 100
with_a_window = pytest.mark.parametrize("windows", [(0, WINDOW), (WINDOW,)], ids=str)


def text(length, first=0):
    return list(range(first, first + length))


def whole_blocks(tokens):
    return tokens - tokens % BLOCK_SIZE


def test_a_window_holds_only_what_its_next_tokens_see():
    rig = Rig(windows=(0, WINDOW))
    sequence = rig.add(text(5000), 300)
    while len(sequence.tokens) < 5200:
        rig.step()
    full, sliding = sequence.tables
    assert NO_BLOCK not in full
    held = [index for index, block in enumerate(sliding) if block != NO_BLOCK]
    assert held == list(range((whole_blocks(5199) + 1 - WINDOW) // BLOCK_SIZE, len(full)))
    assert [pool.used for pool in rig.pools] == [len(full), len(held)]


@with_a_window
def test_a_sequence_may_be_far_longer_than_its_windows_pool(windows):
    rig = Rig([1000 if window == 0 else 17 for window in windows], windows)
    sequence = rig.add(text(6000), 500)
    rig.finish()
    assert len(sequence.tokens) == 6500
    assert rig.computed == 6499


@with_a_window
def test_the_next_turn_reuses_the_prompt_and_the_answer(windows):
    rig = Rig(windows=windows)
    first = rig.add(text(4000), 700)
    rig.finish()
    assert rig.cached_tokens(first.tokens[:] + text(50, 10**6)) == whole_blocks(4699)


@with_a_window
def test_the_next_turn_reuses_the_prompt_where_the_answer_was_rewritten(windows):
    rig = Rig(windows=windows)
    rig.cached_tokens(text(4000), 700)
    assert rig.cached_tokens(text(3995) + text(300, 10**6)) == whole_blocks(3995)


@with_a_window
@pytest.mark.parametrize("question", [1, 40, BRANCH_SLACK])
def test_another_question_about_a_document_reuses_it(windows, question):
    rig = Rig(windows=windows)
    rig.cached_tokens(text(4000) + text(question, 10**6), 200)
    for first in (2 * 10**6, 3 * 10**6):
        assert rig.cached_tokens(text(4000) + text(2000, first), 200) == 4000


@with_a_window
def test_a_branch_far_from_the_prompts_end_is_reused_from_its_third_request_on(windows):
    rig = Rig(windows=windows)
    cached = [rig.cached_tokens(text(1000) + text(3000, index * 10**6)) for index in range(1, 6)]
    assert cached == [0, 0, 992, 992, 992]


def test_a_prefix_counts_only_as_far_as_every_group_has_it():
    rig = Rig([1000, 40], (0, WINDOW))
    rig.cached_tokens(text(640))
    assert rig.cached_tokens(text(650)) == 640
    rig.cached_tokens(text(3000, 10**6))  # This overwrites the window's small pool, and not the other.
    assert rig.cached_tokens(text(650)) == 0


@with_a_window
@pytest.mark.parametrize(("caching", "faulty"), [(False, False), (True, True)])
def test_nothing_stays_of_a_faulty_sequence_or_without_prefix_caching(windows, caching, faulty):
    rig = Rig(windows=windows, enable_prefix_caching=caching)
    sequence = rig.add(text(2000), 500)
    while len(sequence.tokens) < 2300:
        rig.step()
    rig.scheduler.remove(sequence, faulty=faulty)
    assert not any(
        sequence.tokens.key(index) in pool for index in range(2300 // BLOCK_SIZE) for pool in rig.pools
    )


def test_use_is_reported_by_the_fullest_group():
    rig = Rig([100, 20], (0, WINDOW))
    rig.add(text(5 * BLOCK_SIZE), 2)
    rig.step()
    assert [pool.used for pool in rig.pools] == [5, 4]
    assert (rig.scheduler.stats.used_blocks, rig.scheduler.stats.total_blocks) == (20, 100)


def test_idle_blocks_stay_until_the_whole_pool_is_used_and_then_the_oldest_go():
    pool = BlockPool(40)
    for key in range(50):
        block = pool.allocate()
        pool.publish(block, bytes([key]))
        pool.release([block], keep=True)
    assert [key for key in range(50) if bytes([key]) in pool] == list(range(10, 50))
