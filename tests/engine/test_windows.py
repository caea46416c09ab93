"""Freeing the blocks that have left a sliding window changes no bit."""

import random
from collections import Counter

import pytest
from msgspec import structs

from elinvar import LLM, SamplingParams
from elinvar.backend.base import NO_BLOCK
from elinvar.engine.cache import group
from tests.engine.test_invariance import random_options, random_params
from tests.support import tiny
from tests.support.seeded import write_checkpoint

CONTEXT = 640


@pytest.fixture(scope="module", params=["gemma3_text", "mistral"])
def model(request, tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp(request.param), request.param)


def tokens(rng, count):
    return [rng.randrange(3, tiny.TOKENS) for _ in range(count)]


def without_freeing(model, recipe, workload):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(group.CacheGroup, "first_held", lambda self, computed: 0)
        llm = LLM(model, **recipe, max_num_batched_tokens=CONTEXT, max_num_seqs=1, threads=1)
        return [llm.generate(prompt, params)[0] for prompt, params in workload]


def count_freed(llm, happened):
    run = llm._engine.program.step

    def counting(spans, requests):
        happened["freed"] += sum(table.count(NO_BLOCK) for span in spans for table in span.tables)
        return run(spans, requests)

    llm._engine.program.step = counting


@pytest.mark.parametrize("kv_cache_dtype", ["f16", "int8"])
def test_answers_are_those_of_a_cache_that_keeps_everything(model, monkeypatch, kv_cache_dtype):
    rng = random.Random(kv_cache_dtype)
    recipe = {"kv_cache_dtype": kv_cache_dtype, "max_model_len": CONTEXT}
    stems = [[], tokens(rng, 150), tokens(rng, 330)]
    workload = [(rng.choice(stems) + tokens(rng, rng.randint(1, 200)), random_params(rng)) for _ in range(16)]
    expected = without_freeing(model, recipe, workload)

    monkeypatch.setattr(group, "BRANCH_SLACK", 40)  # So that these short prompts lose blocks too.
    happened = Counter()
    for size in (CONTEXT, CONTEXT, 8 * CONTEXT, 8 * CONTEXT):
        options = random_options(rng) | {"kv_cache_tokens": size, "threads": 1}
        llm = LLM(model, **recipe, **options)
        for pool in llm._engine.program.pools:
            pool[:] = 0xFF
        count_freed(llm, happened)
        assert llm.generate(*zip(*workload, strict=True)) == expected, options
        assert llm._engine.stats.used_blocks == 0
        happened.update(structs.asdict(llm._engine.stats))
    assert happened["freed"] and happened["cached_tokens"] and happened["mixed_steps"]


def test_a_conversation_is_not_read_twice(model):
    rng = random.Random(0)
    params = SamplingParams(seed=1, max_tokens=100, ignore_eos=True, logprobs=1)
    llm = LLM(model, threads=1)
    history = tokens(rng, 1500)
    history += llm.generate(history, params)[0].outputs[0].token_ids + tokens(rng, 20)
    (second,) = llm.generate(history, params)
    assert second.num_cached_tokens == 1568
    assert [second] == LLM(model, threads=1, enable_prefix_caching=False).generate(history, params)


def test_a_model_of_only_windows_goes_on_beyond_its_cache(tmp_path):
    model = write_checkpoint(tmp_path, "mistral")
    params = SamplingParams(seed=1, max_tokens=200, ignore_eos=True, logprobs=1)
    prompt = tokens(random.Random(0), 1000)
    small = LLM(model, kv_cache_tokens=192, max_num_batched_tokens=64, threads=1)
    assert small.generate(prompt, params) == LLM(model, threads=1).generate(prompt, params)
