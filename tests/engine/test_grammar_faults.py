"""A grammar that crashes, grows or stalls its process harms only its own request."""

import time

import psutil
import pytest

from elinvar.engine.grammars import pool, process, tenant
from elinvar.request.events import GRAMMAR_FAILED
from tests.support.crashes import streams
from tests.support.processes import has_ended
from tests.support.server import serving
from tests.support.stepping import Stepper

LINKS = {f"d{index}": {"allOf": [{"$ref": f"#/$defs/d{index + 1}"}]} for index in range(5000)}
CHAIN = {"json_schema": {"$defs": LINKS | {"d5000": {"type": "string"}}, "$ref": "#/$defs/d0"}}
HUGE = {"lark_grammar": "start: /((a{1000}){1000}){1000}/"}
WORDS = {"regex": "([a-z]{1,5} ){30}"}
KINDS = [WORDS | {"n": 3}, WORDS | {"beam_width": 3, "n": 2}, {"regex": "(ab){40}"}, {"ignore_eos": True}]


@pytest.fixture(scope="module")
def stepper(tiny_model):
    return Stepper(tiny_model, speculate="ngram", max_num_seqs=6)


@pytest.fixture(scope="module")
def expected(stepper):
    return [stepper.answer(**settings) for settings in KINDS]


def begin_all(stepper):
    request_ids = [stepper.add(**settings) for settings in KINDS]
    while len(stepper.events[request_ids[0]]) < 6:
        stepper.step()
    return request_ids


def sandbox_of(stepper):
    """The fork server of an engine's grammars, and its children."""
    _, _, (started, *_), _ = stepper.engine.vocabulary.grammars._sandbox._server.end.peek()
    fork_server = psutil.Process(started.pid)
    return fork_server, fork_server.children()


@pytest.mark.parametrize("shared_processes", [1, 24])
@pytest.mark.parametrize(
    ("grammar", "limits", "cause"),
    [
        (CHAIN, {}, "crashed"),
        (HUGE, {(pool, "_MEMORY_BYTES"): 2**24}, "too much memory"),
        (HUGE, {(process, "_SHARED_SECONDS"): 0.1, (process, "_PRIVATE_SECONDS"): 0.1}, "took too long"),
    ],
    ids=["crash", "memory", "time"],
)
@pytest.mark.slow
def test_a_fault_fails_its_own_request_alone(
    tiny_model, expected, monkeypatch, shared_processes, grammar, limits, cause
):
    monkeypatch.setattr(pool, "_MAX_SHARED", shared_processes)
    for (module, name), value in limits.items():
        monkeypatch.setattr(module, name, value)
    stepper = Stepper(tiny_model)
    others = begin_all(stepper)
    for faulty in [stepper.add(unchecked=grammar, n=2), stepper.add(unchecked=grammar, beam_width=2, n=2)]:
        endings = stepper.finish(faulty)
        assert [(event.index, event.finish_reason) for event in endings] == [(0, "error"), (1, "error")]
        assert all(event.stop_reason.startswith(GRAMMAR_FAILED) for event in endings)
        assert cause in endings[0].stop_reason
    assert list(map(stepper.finish, others)) == expected


def test_a_crash_spares_the_rest_of_its_submission(stepper, expected):
    faulty = stepper.add(unchecked=CHAIN, submission=-1)
    others = [stepper.add(submission=-1, **settings) for settings in KINDS]
    assert "crashed" in stepper.finish(faulty)[0].stop_reason
    assert list(map(stepper.finish, others)) == expected


@pytest.mark.slow
def test_a_slow_grammar_moves_to_a_process_of_its_own_with_the_same_answer(tiny_model, monkeypatch):
    stepper = Stepper(tiny_model)
    settings = {"grammar": "start: s\ns: s s | C\nC: /./", "ignore_eos": True, "n": 4}
    expected = stepper.answer(**settings)
    request_id = stepper.add(**settings)
    while len(stepper.events[request_id]) < 20:
        stepper.step()
    monkeypatch.setattr(process, "_SLOW_TOKEN_SECONDS", 0)
    while len(stepper.events[request_id]) < 60:
        stepper.step()
    fork_server, processes = sandbox_of(stepper)
    assert sum(each.nice() > fork_server.nice() for each in processes) == 1
    assert stepper.finish(request_id) == expected


def test_a_grammar_whose_tokens_keep_taking_too_long_fails(stepper, monkeypatch):
    monkeypatch.setattr(process, "_SLOW_TOKEN_SECONDS", -1)  # So each token overruns by a second.
    monkeypatch.setattr(tenant, "_MAX_OVERRUN_SECONDS", 4.5)
    *tokens, ending = stepper.answer(**WORDS)
    assert len(tokens) == 4 and ending.stop_reason.startswith(GRAMMAR_FAILED + "it is too slow")


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["processes", "fork server"])
def test_processes_that_are_killed_change_no_answer(tiny_model, expected, victim):
    stepper = Stepper(tiny_model)
    request_ids = begin_all(stepper)
    fork_server, processes = sandbox_of(stepper)
    for each in processes if victim == "processes" else [fork_server, *processes]:
        each.kill()
    assert list(map(stepper.finish, request_ids)) == expected


@pytest.mark.slow
def test_a_late_mask_holds_up_nobody_else_and_survives_preemption(tiny_model, expected):
    stepper = Stepper(tiny_model, max_num_seqs=3)
    stalled = stepper.add(**KINDS[0])
    cancelled = stepper.add(**KINDS[1])
    while len(stepper.events[stalled]) < 6:
        stepper.step()
    _, (stopped,) = sandbox_of(stepper)
    stopped.suspend()
    try:
        assert [stepper.answer(**settings) for settings in KINDS[2:]] == expected[2:]
        assert [event.finish_reason for _, event in stepper.engine.cancel(cancelled)] == ["cancelled"] * 2
        assert stalled in stepper.engine and stepper.engine.stats.preemptions
    finally:
        stopped.resume()
    assert stepper.finish(stalled) == expected[0]


@pytest.mark.parametrize("kind", range(len(KINDS)))
def test_a_request_resumes_from_the_tokens_that_it_has_sent(stepper, expected, kind):
    last = expected[kind][-1].index
    events = [event for event in expected[kind] if event.index == last]
    sent = {last: [event.token_id for event in events[:7]]}
    assert stepper.answer(sent=sent, **KINDS[kind]) == events[7:]


@pytest.mark.slow
def test_processes_are_few_and_end_with_their_llm(tiny_model, monkeypatch):
    monkeypatch.setattr(pool, "_MAX_SHARED", 3)
    before = psutil.Process().children()
    stepper = Stepper(tiny_model)
    stepper.answer()
    assert set(psutil.Process().children()) <= set(before)
    request_ids = [stepper.add(regex=f"{index}x") for index in range(40)]
    texts = ["".join(event.text for event in stepper.finish(each)) for each in request_ids]
    assert texts == [f"{index}x" for index in range(40)]
    fork_server, processes = sandbox_of(stepper)
    assert 1 <= len(processes) <= 3
    del stepper
    while not all(map(has_ended, [fork_server, *processes])):
        time.sleep(0.01)


@pytest.mark.slow
def test_a_killed_worker_takes_its_processes_along_and_formatted_streams_go_on(tiny_model):
    bodies = [{"prompt": "one", "seed": 1, "n": 2, "max_tokens": 700, "guided_regex": "([a-z]+ ){2000}"}]
    orphans = []
    with serving(tiny_model) as server:

        def kill_worker():
            orphans.extend(server.worker().children(recursive=True))
            server.worker().kill()

        assert streams(server, kill_worker, bodies) == streams(server, None, bodies)
        assert len(orphans) >= 2 and all(map(has_ended, orphans))
