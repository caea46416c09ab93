"""The promise: whatever the workload and the engine's settings, an answer is what it is alone."""

import asyncio
import random
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import pytest
from msgspec import structs

from elinvar import LLM, AsyncLLM, SamplingParams
from elinvar.backend.cpu import _kernels
from elinvar.engine.cache import sizing
from elinvar.engine.cache.state_sizing import StatePlan
from tests.support import tiny
from tests.support.shards import in_shards

CONTEXT = 256


def random_params(rng):
    options = {
        "n": [2, 3],
        "cache_salt": ["a", "b"],
        "temperature": [0, 0, 0.3, 1.4],
        "top_k": [1, 5, 50],
        "top_p": [0.5, 0.95],
        "min_p": [0.05],
        "typical_p": [0.8],
        "repetition_penalty": [0.3, 1.3],
        "presence_penalty": [-2, 1],
        "frequency_penalty": [-1, 0.5],
        "logit_bias": [{tiny.END: 6}, {40: 5, 41: -100}],
        "bad_words": [["a", "the"]],
        "stop": [["e"], ["aa", "Z", "1!"]],
        "stop_token_ids": [[50, 60]],
        "ignore_eos": [True],
        "allow_empty": [False],
        "min_tokens": [3],
        "prompt_logprobs": [0, 2],
        "logprobs_mode": ["processed"],
    }
    chosen = {name: rng.choice(values) for name, values in options.items() if rng.random() < 0.3}
    if rng.random() < 0.2:
        chosen |= rng.choice(
            [
                {"regex": "(the|one|[a-z] )+[.]"},
                {"json_schema": {"type": "array", "items": {"enum": [1, 22]}}},
            ]
        )
    if rng.random() < 0.15:
        chosen |= {"beam_width": 3, "n": 1, "length_penalty": rng.choice([0, 1.5])}
    return SamplingParams(seed=rng.getrandbits(64), max_tokens=rng.randint(3, 90), logprobs=2, **chosen)


def random_workload(rng, size=24):
    def tokens(most):
        return [rng.randrange(3, tiny.TOKENS) for _ in range(rng.randint(1, most))]

    stems = [[], tokens(130), tokens(130)]
    return [(rng.choice(stems) + tokens(40), random_params(rng)) for _ in range(size)]


def random_options(rng):
    return {
        "max_num_seqs": rng.choice([2, 7, 64]),
        "max_num_batched_tokens": rng.choice([5, 33, 200]),
        "kv_cache_tokens": rng.choice([CONTEXT, 2 * CONTEXT, 16 * CONTEXT]),
        "enable_prefix_caching": rng.random() < 0.7,
        "prefill_policy": rng.choice(["shortest", "fair"]),
        "speculate": rng.choice([None, "ngram"]),
        "threads": rng.choice([1, 2, 3, 5]),
    }


def alone(model, recipe, workload):
    llm = LLM(model, **recipe, max_num_seqs=1, enable_prefix_caching=False, threads=1)
    return [llm.generate(prompt, params)[0] for prompt, params in workload]


def with_llm(model, options, workload):
    llm = LLM(model, **options)
    for pool in llm._engine.program.pools:
        pool[:] = 0xFF
    return llm.generate(*zip(*workload, strict=True)), llm._engine.stats


def with_async_llm(model, options, workload):
    async def run():
        async with AsyncLLM(model, **options) as llm:
            results = await asyncio.gather(*(llm.generate(prompt, params) for prompt, params in workload))
            return [outputs[0] for outputs in results], llm._engine.replicas[0].stats

    return asyncio.run(run())


@pytest.mark.parametrize(
    ("quantization", "kv_cache_dtype"),
    [
        ("none", "f16"),
        ("int8", "int8"),
        pytest.param("int8", "int8 attention", marks=pytest.mark.slow),
        pytest.param("int4", "f16", marks=pytest.mark.slow),
        pytest.param("none", "int8", marks=pytest.mark.slow),
        pytest.param("int8", "f16", marks=pytest.mark.slow),
        pytest.param("int4", "int8", marks=pytest.mark.slow),
    ],
)
def test_every_answer_is_what_it_is_alone(tiny_model, monkeypatch, quantization, kv_cache_dtype):
    rng = random.Random(f"{quantization} {kv_cache_dtype}")
    recipe = {"quantization": quantization, "kv_cache_dtype": kv_cache_dtype, "max_model_len": CONTEXT}
    if kv_cache_dtype == "int8 attention":
        recipe |= {"kv_cache_dtype": "int8", "attention": "int8"}
    workload = random_workload(rng)
    expected = alone(tiny_model, recipe, workload)
    assert {sample.finish_reason for output in expected for sample in output.outputs} == {"stop", "length"}

    happened = Counter()
    for run in [with_llm] * 10 + [with_async_llm]:
        options = random_options(rng)
        monkeypatch.setenv("ELINVAR_ISA", rng.choice(_kernels.supported_sets()))
        order = rng.sample(range(len(workload)), len(workload))
        outputs, stats = run(tiny_model, recipe | options, [workload[i] for i in order])
        assert outputs == [expected[i] for i in order], options
        assert (stats.running, stats.waiting, stats.used_blocks) == (0, 0, 0)
        happened.update(structs.asdict(stats))
    for occurrence in ("preemptions", "cached_tokens", "mixed_steps", "accepted_drafts"):
        assert happened[occurrence] > 0, occurrence
    assert happened["drafted_tokens"] > happened["accepted_drafts"]


class Kind(NamedTuple):
    family: str
    quantization: str
    kv_cache_dtype: str
    ranks: int
    stages: int
    changes: dict | None = None


# Each recipe meets recurrent state, and some stages lack a whole cache group.
LAYERS = {
    "Gated DeltaNet, gated shared expert": Kind("qwen3_next", "int8", "f16", 3, 2),
    "short convolution, windows": Kind("lfm3", "none", "int8", 2, 2),
    "short convolution, sigmoid router": Kind("lfm2_moe", "int4", "f16", 1, 3),
    "Mamba-2, latent experts": Kind("nemotron_h", "none", "f16", 2, 2),
    "Mamba-2 without attention": Kind(
        "granitemoehybrid", "int4", "int8", 1, 2, {"layer_types": ["mamba"] * 3}
    ),
    "latent attention, grouped router": Kind(
        "glm4_moe_lite", "int8", "int8", 2, 2, {"n_group": 3, "topk_group": 2}
    ),
    "shared KV, per-layer embeddings": Kind("gemma4", "int4", "int8", 1, 3),
    "keys as values, scaled experts": Kind("gemma4_text", "int8", "f16", 2, 1),
    "sinks, router with a bias, MXFP4": Kind("gpt_oss", "none", "f16", 2, 2),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYERS)
def test_every_kind_of_layer_answers_as_it_does_alone(tmp_path, monkeypatch, name):
    from tests.support import families

    kind = LAYERS[name]
    network = families.network(kind.family, **kind.changes or {})
    model = (families.save_mxfp4 if "MXFP4" in name else families.save)(network, tmp_path)
    rng = random.Random(name)
    recipe = {
        "quantization": kind.quantization,
        "kv_cache_dtype": kind.kv_cache_dtype,
        "max_model_len": CONTEXT,
    }
    workload = [(prompt, replace(params, max_tokens=12)) for prompt, params in random_workload(rng, 4)]
    # Whatever was drawn: samples that outgrow a small cache, beams, scores, and repetition for drafts.
    stem = workload[0][0][:30] + [9] * 40
    fixed = SamplingParams(seed=1, max_tokens=40, logprobs=1, ignore_eos=True)
    workload += [
        ([6] * 30, replace(fixed, n=4)),
        (stem, replace(fixed, beam_width=3, max_tokens=8)),
        ([*stem, 4], replace(fixed, n=2, max_tokens=4, prompt_logprobs=1)),
        ([*stem, 5], replace(fixed, temperature=4, logit_bias={50: 60, 51: 60})),
    ]
    expected = alone(model, recipe | {"state_snapshots": 0}, workload)

    def check(indices, state, **settings):
        options = random_options(rng) | settings | {"threads": 1}
        monkeypatch.setattr(sizing, "plan_state", lambda options, memories: state)
        order = rng.sample(indices, len(indices))
        outputs, stats = with_llm(model, recipe | options, [workload[i] for i in order])
        assert outputs == [expected[i] for i in order], options
        assert (stats.running, stats.waiting, stats.used_blocks) == (0, 0, 0)
        return stats

    drafting = {"enable_prefix_caching": True, "speculate": "ngram", "max_num_batched_tokens": 33}
    with in_shards(kind.ranks, kind.stages, lambda: rng.randint(1, 3)):
        stats = check([5, 6, 7], StatePlan(12, 6), **drafting)
    assert stats.cached_tokens
    assert stats.drafted_tokens > stats.accepted_drafts > 0

    assert check(range(8), StatePlan(3, 2), **drafting).mixed_steps
    check(range(8), StatePlan(40, 24), kv_cache_tokens=CONTEXT, max_num_seqs=64)
    monkeypatch.setenv("ELINVAR_ISA", rng.choice(_kernels.supported_sets()))
    stats = check([4], StatePlan(8, 4), kv_cache_tokens=CONTEXT, max_num_seqs=64, max_num_batched_tokens=200)
    assert stats.preemptions or not stats.total_blocks

    # The last answer, scored in chunks.
    decoded = expected[-1].outputs[0]
    scoring = (workload[-1][0] + decoded.token_ids, SamplingParams(max_tokens=0, prompt_logprobs=1))
    (scored,), _ = with_llm(model, recipe | {"max_num_batched_tokens": 7, "threads": 2}, [scoring])
    assert scored.prompt_logprobs[-40:] == decoded.logprobs


def test_llm_and_async_llm_give_the_same_events(tiny_model):
    workload = random_workload(random.Random(5), 10)

    async def in_a_worker():
        async with AsyncLLM(tiny_model) as llm:
            return [[event async for event in llm.stream(prompt, params)] for prompt, params in workload]

    llm = LLM(tiny_model)
    assert asyncio.run(in_a_worker()) == [list(llm.stream(prompt, params)) for prompt, params in workload]


def test_scoring_an_answer_gives_the_bits_of_decoding_it(small_llm):
    params = SamplingParams(seed=1, max_tokens=330, ignore_eos=True, logprobs=3)
    (decoded,) = small_llm.generate("one, two, three,", params)
    whole = decoded.prompt_token_ids + decoded.outputs[0].token_ids
    (scored,) = small_llm.generate(whole, SamplingParams(max_tokens=0, prompt_logprobs=3))
    assert scored.prompt_logprobs[-330:] == decoded.outputs[0].logprobs


def test_each_sample_reports_a_seed_that_replays_it_alone(tiny_llm):
    params = SamplingParams(n=4, max_tokens=20, logprobs=0)
    samples = tiny_llm.generate("one", params)[0].outputs
    assert len({sample.text for sample in samples}) == 4
    for sample in samples:
        assert 0 <= sample.seed < 2**53
        (replayed,) = tiny_llm.generate("one", replace(params, n=1, seed=sample.seed))[0].outputs
        assert replace(replayed, index=sample.index) == sample


def test_speculation_takes_fewer_steps_to_the_same_answer(small_model, small_llm):
    text = "The watchmaker cleaned every wheel, oiled the pivots, and fitted a new hairspring. "
    llm = LLM(small_model, quantization="int8", speculate="ngram")
    for temperature in (0, 0.3):
        params = SamplingParams(temperature=temperature, seed=3, max_tokens=60, logprobs=1)
        assert llm.generate(text * 3, params) == small_llm.generate(text * 3, params)
    assert llm._engine.stats.steps < 60
