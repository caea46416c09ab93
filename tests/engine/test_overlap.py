"""Passes that run ahead of their tokens change no event, whatever happens meanwhile."""

import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from msgspec import structs

from elinvar import LLM, SamplingParams
from elinvar.engine.cache import sizing
from elinvar.engine.cache.state_sizing import StatePlan
from elinvar.worker.suspects import Suspects
from tests.engine.test_invariance import CONTEXT, alone, random_options, random_workload, with_llm
from tests.support import tiny
from tests.support.overlap import overlapping
from tests.support.stepping import Stepper

ENDLESS = {"ignore_eos": True, "max_tokens": 100}


def overlapped(model, **options):
    with overlapping():
        return Stepper(model, **options)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["attention", "window", "hybrid"])
def test_every_answer_is_what_it_is_alone(request, tmp_path, monkeypatch, kind):
    if kind == "window":
        model = tiny.write_model(tmp_path, model_type="mistral", sliding_window=40)
    else:
        model = request.getfixturevalue("hybrid_model" if kind == "hybrid" else "tiny_model")
    rng = random.Random(kind)
    recipe = {"max_model_len": CONTEXT}
    # Starting a grammar's process takes longer than all the rest.
    workload = [
        (prompt, params if kind == "attention" else replace(params, regex=None, json_schema=None))
        for prompt, params in random_workload(rng, 10)
    ]
    workload.append(([6] * 30, SamplingParams(seed=1, n=7, logprobs=1, **ENDLESS)))
    workload.append(([7] * 70, SamplingParams(seed=1, n=2, max_tokens=9, logprobs=1)))
    expected = alone(model, recipe, workload)
    happened = Counter()
    for state, settings in (
        (StatePlan(40, 16), {"kv_cache_tokens": CONTEXT, "max_num_seqs": 7, "speculate": None}),
        (StatePlan(5, 1), {"max_num_batched_tokens": 5, "enable_prefix_caching": False, "speculate": None}),
        (StatePlan(40, 8), {"max_num_seqs": 64, "max_num_batched_tokens": 200, "speculate": "ngram"}),
    ):
        options = random_options(rng) | {"threads": 1, "enable_prefix_caching": True} | settings
        monkeypatch.setattr(sizing, "plan_state", lambda options, memories, state=state: state)
        with overlapping() as programs:
            outputs, stats = with_llm(model, recipe | options, workload)
        assert outputs == expected, options
        assert (stats.running, stats.waiting, stats.used_blocks) == (0, 0, 0)
        happened.update(structs.asdict(stats), passes_ahead=programs[0].passes_ahead)
    assert happened["passes_ahead"] > 100
    assert happened["preemptions"] and happened["cached_tokens"]


@pytest.mark.parametrize("settings", [{}, {"repetition_penalty": 1.5, "regex": "[a-z ]{200}"}])
def test_all_steps_after_the_prompts_run_ahead_and_none_is_wasted(tiny_model, settings):
    stepper = overlapped(tiny_model)
    for seed in range(3):
        request = stepper.add([5] * (seed + 1), seed=seed, **ENDLESS, **settings)
    stepper.finish(request)
    program = stepper.engine.program
    if settings:  # A late mask costs a step.
        assert program.passes_ahead > 50
    else:
        assert program.passes == [(False, 6)] + [(True, 3)] * 99
        assert program.repeats == 98


@pytest.mark.parametrize(
    "settings",
    [
        {"min_tokens": 9, "logit_bias": {tiny.END: 100}},
        {"min_tokens": 9, "stop_token_ids": list(range(3, 100))},
        {"allow_empty": False, "stop": ["e"]},
        {"presence_penalty": 2},
        {"repetition_penalty": 3},
        {"bad_words": ["a", "the one"]},
        {"allowed_token_ids": [50, 51]},
        {"top_p": 0.8, "logprobs": 3, "max_tokens": 3},
    ],
)
def test_requests_are_repeated_only_while_they_stay_the_same(tiny_model, settings):
    def answers(stepper):
        requests = [stepper.add(**{"max_tokens": 60} | settings), stepper.add("two", **ENDLESS)]
        return [stepper.finish(request) for request in requests]

    stepper = overlapped(tiny_model)
    assert answers(stepper) == answers(Stepper(tiny_model))
    assert stepper.engine.program.repeats > 30


def test_a_newcomer_waits_one_step_and_a_cancelled_stream_leaves_the_others_alone(tiny_model):
    stepper = overlapped(tiny_model)
    cancelled, kept = (stepper.add(seed=seed, **ENDLESS) for seed in (1, 2))
    for _ in range(31):
        stepper.step()
    stepper.engine.cancel(cancelled)
    newcomer = stepper.add("two", **ENDLESS)
    assert [request for request, _ in stepper.step()] == [kept]
    assert [request for request, _ in stepper.step()] == [kept, newcomer]
    plain = Stepper(tiny_model)
    assert stepper.finish(kept) == plain.answer(seed=2, **ENDLESS)
    assert stepper.finish(newcomer) == plain.answer("two", **ENDLESS)


def test_steps_run_ahead_of_a_queue_that_cannot_get_in(tiny_model):
    stepper = overlapped(tiny_model, max_num_seqs=1)
    first, second = (stepper.add(**ENDLESS) for _ in range(2))
    stepper.finish(first)
    assert stepper.engine.program.passes_ahead > 80
    assert [request for request, _ in stepper.step()] == [second]


def test_a_fault_in_a_pass_that_ran_ahead_counts_only_if_its_token_was_kept(tmp_path):
    def spoil(weights):
        weights["model.embed_tokens.weight"][77, 3] = np.nan

    model = tiny.write_model(tmp_path, edit=spoil)

    def answers(stepper):
        requests = [
            stepper.add(logit_bias={77: 100}, stop_token_ids=[77]),
            stepper.add(logit_bias={77: -100}, ignore_eos=True),
            stepper.add(logit_bias={77: 100}),
            stepper.add(min_tokens=1, stop_token_ids=range(tiny.TOKENS)),
        ]
        return [stepper.finish(request) for request in requests]

    found = answers(overlapped(model))
    assert [events[-1].finish_reason for events in found] == ["stop", "length", "error", "error"]
    assert found == answers(Stepper(model))


@pytest.mark.slow
def test_a_hybrid_leaves_the_snapshots_that_it_would_leave_without_running_ahead(hybrid_model):
    def next_turns(llm):
        params = SamplingParams(seed=1, max_tokens=200, min_tokens=70, logit_bias={tiny.END: 100}, logprobs=1)
        (first,) = llm.generate([9] * 40, params)
        text = first.prompt_token_ids + first.outputs[0].token_ids
        assert first.outputs[0].finish_reason == "stop"
        turns = []
        for length in (len(text), len(text) - 9):
            events = list(llm.stream([*text[:length], 8, 8], params))
            assert events[0].cached_tokens > 64
            turns.append(events)
        return turns

    with overlapping() as programs:
        llm = LLM(hybrid_model, threads=1)
    assert next_turns(llm) == next_turns(LLM(hybrid_model, threads=1))
    assert programs[0].passes_ahead > 200
    assert llm._engine._scheduler.cache._state.pool.used == 0


@pytest.mark.slow
def test_interruptions_and_suspects_change_no_answer(hybrid_model):
    stepper = overlapped(hybrid_model)
    engine = stepper.engine
    suspects = Suspects(engine, lambda report: None)
    collect = engine.program.collect

    def interrupted(*arguments):
        collect(*arguments)
        raise KeyboardInterrupt

    requests = [stepper.add([7] * 30, seed=seed, **ENDLESS) for seed in range(2)]
    for step in range(40):
        if step == 20:
            with suspects.adding(2, isolated_tokens=3):
                requests.append(stepper.add([7] * 30, seed=2, **ENDLESS))
        engine.program.collect = interrupted if step in (4, 11, 12) else collect
        try:
            events = engine.step(suspects.split)
        except KeyboardInterrupt:
            continue
        suspects.observe(events)
        for request, event in events:
            stepper.events[request].append(structs.replace(event, cached_tokens=0))
    plain = Stepper(hybrid_model)
    for seed, request in enumerate(requests):
        assert stepper.finish(request) == plain.answer([7] * 30, seed=seed, **ENDLESS)
