"""What a large request costs a step is bounded, and its answer is the same for that."""

import random
import tracemalloc

import numpy as np
import pytest

from elinvar import SamplingParams
from elinvar.engine import engine, tasks
from elinvar.engine.jobs import beam_search
from elinvar.engine.speculation.ngram import _after_last_occurrence
from elinvar.engine.tokens import Tokens
from elinvar.sampling.rules import NO_IDS, LogitRules
from tests.support import tiny
from tests.support.stepping import Stepper


@pytest.fixture
def stepper(tiny_model):
    return Stepper(tiny_model)


def sample_requests(stepper):
    """A list that gets the requests of every later step."""
    seen = []
    step = stepper.engine.program.step
    stepper.engine.program.step = lambda spans, requests: seen.extend(requests) or step(spans, requests)
    return seen


def queue_up(stepper, sequences):
    """Lets jobs start sequences while the model stands still."""
    while stepper.engine.stats.waiting < sequences:
        stepper.engine._run_tasks()


def test_beams_read_few_tokens_however_many_could_end_them(stepper):
    seen = sample_requests(stepper)
    stepper.answer(beam_width=4, stop_token_ids=list(range(3, 60)) * 70)
    assert max(request.top_logprobs for request in seen) <= 24


@pytest.mark.parametrize(
    "more",
    [{}, {"min_tokens": 3}, {"stop": list("abcdefghijklmnop")}, {"regex": "[ -~]*"}],
    ids=["plain", "min_tokens", "stop", "regex"],
)
def test_beams_that_must_read_deeper_find_what_reading_all_would(stepper, monkeypatch, more):
    ends = random.Random(0).sample(range(tiny.TOKENS), 255)
    settings = {"beam_width": 5, "n": 5, "stop_token_ids": ends, "max_tokens": 6} | more
    seen = sample_requests(stepper)
    found = stepper.answer(**settings)
    assert len({request.top_logprobs for request in seen}) > 1
    monkeypatch.setattr(beam_search, "_SPARE_DEPTH", tiny.TOKENS)
    assert stepper.answer(**settings) == found


def test_a_finished_search_sends_its_events_over_several_steps_and_can_be_cancelled_there(stepper):
    request_id = stepper.add(beam_width=32, n=32, logprobs=100, ignore_eos=True)
    while not stepper.events[request_id]:
        stepper.step()
    assert sum(tasks.event_size(event) for _, event in stepper.step()) < 2 * tasks._OUTPUT_PER_STEP
    events = stepper.events[request_id] + [event for _, event in stepper.engine.cancel(request_id)]
    assert [event.index for event in events if event.finish_reason] == list(range(32))
    assert events[-1].finish_reason == "cancelled" and not stepper.engine.busy


@pytest.mark.parametrize("seconds_for_tasks", [0.001, 0.02], ids=["slow machine", "fast machine"])
def test_a_stream_goes_on_while_long_samples_are_replayed(stepper, monkeypatch, seconds_for_tasks):
    monkeypatch.setattr(tasks, "_SECONDS_PER_STEP", seconds_for_tasks)
    stream = stepper.add(ignore_eos=True)
    stepper.step()  # Until its first token, it would wait behind samples that have resumed.
    resumed = stepper.add(n=256, max_tokens=4000, sent=dict.fromkeys(range(256), [5] * 3999))
    for _ in range(5):
        stepper.step()
    assert len(stepper.events[stream]) == 1 + 5
    stats = stepper.engine.stats
    assert stats.running + stats.waiting < 256 and resumed in stepper.engine


@pytest.mark.slow
def test_a_short_request_starts_at_once_beside_many_beam_searches(stepper):
    for prompt in range(16):
        stepper.add([prompt + 3], submission=-1, beam_width=256, ignore_eos=True)
    queue_up(stepper, 16)
    stepper.step()
    queue_up(stepper, 1000)
    short = stepper.add(max_tokens=8, ignore_eos=True)
    for _ in range(12):
        stepper.step()
    assert len(stepper.events[short]) == 8


def test_samples_share_their_prompt_and_settings(stepper):
    prompt = random.Random(0).choices(range(tiny.TOKENS), k=4000)
    words = [f"{index} {'x' * 200}" for index in range(100)]
    tracemalloc.start()
    try:
        stepper.add(prompt, n=256, repetition_penalty=2, bad_words=words, logit_bias=dict.fromkeys(prompt, 1))
        queue_up(stepper, 256)
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 256 * len(prompt) * 2


def test_sampling_in_slices_changes_nothing(stepper, monkeypatch):
    settings = {"n": 5, "logit_bias": {9: 1}, "prompt_logprobs": 2, "frequency_penalty": 1}
    whole = stepper.answer("one two", **settings)
    monkeypatch.setattr(engine, "_SLICE_BYTES", 1)
    assert stepper.answer("one two", **settings) == whole


@pytest.mark.parametrize("counting", ["answer", "text", "share of text"])
def test_rules_give_the_edits_that_their_definitions_say(counting):
    rng = random.Random(0)
    params = SamplingParams(presence_penalty=0.3, frequency_penalty=-0.7, repetition_penalty=1.5)
    for _ in range(30):
        prompt = rng.choices(range(2, 6), k=rng.randint(1, 9))
        runs = [rng.choices(range(8), k=rng.randint(1, 3)) for _ in range(6)]
        rules = LogitRules(params, prompt, NO_IDS, runs[:3], runs[3:], counting)
        answer = []
        for token in rng.choices(range(8), k=20):
            rules = rules.fork()
            rules.accept(token)
            answer.append(token)
            counted = answer if counting == "answer" else prompt + answer
            frequency = -0.7 / len(counted) if counting == "share of text" else -0.7
            expected = np.zeros(8, np.float32)
            for each in counted:
                expected[each] = -(0.3 + frequency * counted.count(each))
            for *beginning, last in runs[:3]:
                if answer[len(answer) - len(beginning) :] == beginning:
                    expected[last] = -np.inf
            request = rules.sample_request(0, 0, NO_IDS, None)
            assert np.array_equal(np.bincount(request.biased, request.biases, 8), expected)
            assert set(request.repeated) == {*prompt, *answer}
            assert rules.at_stop_sequence == any(answer[-len(run) :] == run for run in runs[3:])


def test_tokens_have_the_same_slices_and_keys_wherever_the_prompt_ends():
    values = list(range(100, 200))
    whole = Tokens(values)
    for split in (1, 31, 32, 33, 64, 99):
        tokens = Tokens(values[:split]).fork(values[split:])
        for start in range(-3, 105, 6):
            assert all(tokens[start:stop] == values[start:stop] for stop in range(-3, 105, 5))
        assert [tokens[index] for index in range(-100, 100)] == values + values
        assert [tokens.key(block) for block in (2, 0, 1)] == [whole.key(block) for block in (2, 0, 1)]
        assert tokens.tail_key == whole.tail_key != Tokens(values, b"salt").tail_key


def test_a_draft_follows_the_last_long_match_or_else_the_last_short_one():
    rng = random.Random(0)
    for _ in range(500):
        tokens = rng.choices(range(3), k=rng.randint(1, 30))
        follows = [
            end
            for size in (2, 4)
            for end in range(size, len(tokens))
            if tokens[end - size : end] == tokens[-size:]
        ]
        assert _after_last_occurrence(np.array(tokens)) == (follows[-1] if follows else None)
