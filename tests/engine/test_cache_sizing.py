"""How memory is divided among the cache groups."""

import random

import pytest

from elinvar import SetupError
from elinvar.backend.base import BLOCK_SIZE
from elinvar.engine.cache.group import peak_blocks
from elinvar.engine.cache.sizing import Memory, bytes_for_context, plan_cache
from elinvar.model.cache_spec import PagedKv, RecurrentState
from elinvar.request.options import EngineOptions

GB = 10**9
FULL, SLIDING = PagedKv(4, 256), PagedKv(4, 256, window=1024)
# Gemma 3 4B: 5 full layers and 29 sliding ones.
LAYER_BLOCK = 2 * 4 * 256 * 2 * BLOCK_SIZE
GEMMA3 = (5 * LAYER_BLOCK, 29 * LAYER_BLOCK)
CONTEXT = 131072
# Qwen3.5 27B: 16 layers of attention, and 48 of Gated DeltaNet.
STATE = RecurrentState(10240, 4, 48, 128, 128)
HYBRID = {"specs": (FULL, STATE), "block_bytes": (16 * LAYER_BLOCK, 157 * 10**6)}


def plan(free, specs=(FULL, SLIDING), block_bytes=GEMMA3, **options):
    return plan_cache(specs, CONTEXT, EngineOptions(**options), [Memory(free, block_bytes)])


def test_with_room_for_a_context_all_groups_get_the_same_tokens():
    full, sliding = plan(40 * GB).blocks
    assert full == sliding == 20 * GB // sum(GEMMA3)


def test_windows_give_way_so_that_a_whole_context_fits():
    assert CONTEXT // BLOCK_SIZE * sum(GEMMA3) > 18 * GB
    found = plan(12 * GB)
    assert found.context == CONTEXT
    assert Memory(0, GEMMA3).bytes_for(found.blocks) <= 6 * GB


def test_with_too_little_memory_the_context_is_cut_and_that_is_logged(caplog):
    found = plan(2 * GB)
    assert found.context == found.blocks[0] * BLOCK_SIZE
    assert 3 * (GB // sum(GEMMA3)) * BLOCK_SIZE < found.context < CONTEXT
    assert f"limited to that instead of {CONTEXT}" in caplog.text


def test_a_model_of_only_windows_serves_more_than_its_cache_holds():
    found = plan(GB, [SLIDING], GEMMA3[1:], kv_cache_tokens=2048)
    assert (found.blocks, found.context) == ([64], CONTEXT)
    assert plan(GB, [SLIDING], GEMMA3[1:], kv_cache_tokens=1024).context == 1024


def test_a_given_size_is_the_full_groups_even_where_the_windows_cannot_match_it():
    assert plan(40 * GB, kv_cache_tokens=CONTEXT).blocks == [4096, 4096]
    full, sliding = plan(10 * GB, kv_cache_tokens=CONTEXT).blocks
    assert full == 4096
    assert peak_blocks(1024, 384, CONTEXT) <= sliding < 4096


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_model_len": CONTEXT}, "131,072 tokens needs 3.2 GB.*2.0 GB is free"),
        ({"kv_cache_tokens": CONTEXT}, "131,072 tokens needs 3.2 GB.*lower --kv-cache-tokens"),
        ({"kv_cache_tokens": 2048, "max_model_len": 4096}, "--kv-cache-tokens holds only 2048"),
    ],
)
def test_what_cannot_fit_is_refused(options, message):
    with pytest.raises(SetupError, match=message):
        plan(2 * GB, **options)


@pytest.mark.parametrize("seed", range(100))
def test_every_process_has_room_and_one_sequence_always_fits(seed):
    rng = random.Random(seed)
    specs = rng.choice([[FULL], [SLIDING], [FULL, SLIDING], [FULL, PagedKv(4, 256, 50), SLIDING]])
    # A pipeline stage may have no layer of a group.
    memories = [
        Memory(rng.randint(1, 60) * GB // 10, tuple(rng.choice([0, 1, 9]) * LAYER_BLOCK for _ in specs))
        for _ in range(rng.randint(1, 3))
    ]
    options = EngineOptions(max_num_seqs=rng.choice([1, 256]), max_num_batched_tokens=rng.choice([1, 4096]))
    found = plan_cache(specs, CONTEXT, options, memories)
    for memory in memories:
        assert memory.bytes_for(found.blocks) <= memory.free_bytes / 2
    for spec, size in zip(specs, found.blocks, strict=True):
        assert size >= peak_blocks(spec.window, options.max_num_batched_tokens, found.context)
    # Never less than if every layer kept every position.
    undivided = min(memory.free_bytes // 2 // max(1, sum(memory.block_bytes)) for memory in memories)
    assert found.context >= min(CONTEXT, undivided * BLOCK_SIZE)


def test_state_takes_a_quarter_of_the_memory_and_snapshots_half_of_that():
    found = plan(40 * GB, **HYBRID)
    assert (found.blocks[1], found.snapshots, found.context) == (63, 31, CONTEXT)
    assert Memory(0, HYBRID["block_bytes"]).bytes_for(found.blocks) <= 25 * GB
    roomy = plan(400 * GB, **HYBRID, max_num_seqs=8)
    assert (roomy.blocks[1], roomy.snapshots) == (64 + 2 * 8, 64)


def test_snapshots_that_are_asked_for_come_on_top_of_running_sequences():
    found = plan(40 * GB, **HYBRID, state_snapshots=100)
    assert (found.blocks[1], found.snapshots) == (132, 100)


def test_state_gives_way_to_a_context_that_is_asked_for():
    found = plan(9 * GB, **HYBRID, max_model_len=CONTEXT)
    assert (found.blocks, found.context) == ([4096, 2], CONTEXT)


def test_a_model_without_attention_has_its_whole_context():
    found = plan(GB, [STATE], HYBRID["block_bytes"][1:], kv_cache_tokens=32)
    assert (found.blocks, found.context, found.kv_tokens) == ([1], CONTEXT, 0)


@pytest.mark.parametrize(
    ("free", "options", "message"),
    [
        (GB // 10, {}, "recurrent state needs 157.0 MB of memory, and 97.9 MB is free"),
        (87 * GB // 10, {"max_model_len": CONTEXT}, "110.1 MB is free beside the KV cache.*--max-model-len"),
        (GB, {"state_snapshots": 6}, "--state-snapshots is 6, but only 5 fit"),
    ],
)
def test_state_that_cannot_fit_is_refused(free, options, message):
    with pytest.raises(SetupError, match=message):
        plan(free, **HYBRID, **options)


@pytest.mark.parametrize("seed", range(40))
def test_state_never_overflows_any_process(seed):
    rng = random.Random(seed)
    paged = rng.choice([[], [FULL], [SLIDING], [FULL, SLIDING]])
    specs = [*paged, *[STATE, RecurrentState(2048, 3)][: rng.randint(1, 2)]]
    memories = [
        Memory(
            rng.randint(9, 90) * GB // 10,
            tuple(rng.choice(sizes) * (LAYER_BLOCK if spec in paged else 10**6) for spec in specs),
        )
        for sizes in ([1, 70], [0, 1, 70])
    ]
    options = EngineOptions(state_snapshots=rng.choice([None, 0, 4]), max_num_seqs=rng.choice([1, 256]))
    found = plan_cache(specs, CONTEXT, options, memories)
    assert all(memory.bytes_for(found.blocks) <= memory.free_bytes for memory in memories)
    assert found.blocks[-1] > found.snapshots
    for spec, size in zip(paged, found.blocks, strict=False):
        assert size >= peak_blocks(spec.window, options.max_num_batched_tokens, found.context)


@pytest.mark.parametrize(
    "model",
    [{"specs": [FULL], "block_bytes": GEMMA3[:1]}, {"specs": (FULL, SLIDING), "block_bytes": GEMMA3}, HYBRID],
)
@pytest.mark.parametrize(
    "flags", [{}, {"max_model_len": 8192}, {"kv_cache_tokens": 8192}, {"state_snapshots": 9}]
)
def test_a_budget_is_kept_and_used_and_the_one_for_a_context_is_enough(model, flags):
    options = EngineOptions(**flags)
    least = bytes_for_context(model["specs"], model["block_bytes"], 8192, options)
    for budget in (least, least + 10**6, 3 * least):
        memory = Memory(budget, model["block_bytes"], is_budget=True)
        found = plan_cache(model["specs"], CONTEXT, options, [memory])
        assert found.context >= 8192
        assert memory.bytes_for(found.blocks) <= budget
        assert "kv_cache_tokens" in flags or memory.bytes_for(found.blocks) > 0.9 * budget


def test_a_decoder_that_pools_gets_little_more_than_its_context():
    found = plan_cache([FULL], 2048, EngineOptions(), [Memory(40 * GB, GEMMA3[:1])], is_pooling=True)
    assert (found.context, found.kv_tokens) == (2048, 2048 + 4096)
