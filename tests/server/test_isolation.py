"""No request harms another. `benchmarks.isolation` times the same requests."""

import asyncio
import json
import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import psutil
import pytest

from elinvar import AsyncLLM, RequestError, SamplingParams
from tests.support import hostile
from tests.support.hostile import CASES, CHAT, COMPLETIONS, chat, completion
from tests.support.processes import has_ended
from tests.support.server import lines_of, run, serving, wait_until
from tests.support.triton import streaming

pytestmark = pytest.mark.slow

BYSTANDER = completion(max_tokens=100, logprobs=1)
SPINNING = chat(chat_template_kwargs={"spin": True})


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return hostile.write_model(tmp_path_factory.mktemp("hostile"))


@pytest.fixture(scope="module")
def server(model):
    with serving(model, "--threads", 1) as server:
        yield server


@pytest.fixture(scope="module")
def patient(model):
    """It lets a template spin, has room for two samples, and gives a request 20 MB."""
    flags = {"prepare-seconds": 1000, "num-seqs": 2, "queued-requests": 0, "request-mb": 20}
    with serving(
        model, "--threads", 1, *(f"--max-{name}={value}" for name, value in flags.items())
    ) as server:
        yield server


def choices(server):
    return [chunk["choices"] for chunk in server.stream(COMPLETIONS, **BYSTANDER)]


def start_request(server, path, body, missing=0):
    """Sends a request, but for its last `missing` bytes."""
    data = json.dumps(body).encode()
    client = socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])))
    with suppress(ConnectionError):
        client.sendall(
            f"POST {path} HTTP/1.1\r\nContent-Length: {len(data) + missing}\r\n\r\n".encode() + data
        )
    return client


def sandbox_processes(server):
    (fork_server,) = server.children("elinvar.sandbox")
    return fork_server.children()


def spinning(server):
    found = []
    for process in sandbox_processes(server):
        with suppress(psutil.NoSuchProcess):
            found += [process] if process.status() == "running" and process.cpu_times().user > 0.1 else []
    return found


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if not case.is_slow])
def test_a_hostile_request_is_answered_or_refused_and_a_stream_keeps_its_bits(server, name):
    case = CASES[name]
    worker = server.worker()
    expected = choices(server)
    done = threading.Event()

    def bystander():
        while not done.is_set():
            assert choices(server) == expected

    with ThreadPoolExecutor(1) as pool:
        standing_by = pool.submit(bystander)
        try:
            status, tail, _ = hostile.send(server, case.path, case.body())
        finally:
            done.set()
        standing_by.result()
    if case.cause:
        assert status in (400, 422) and re.search(case.cause, tail), tail
    else:
        assert status == 200 and '"error"' not in tail, tail
    assert worker.is_running()


def test_preparation_counts_against_admission_and_stops_when_its_client_leaves(patient):
    with ExitStack() as clients:
        for _ in range(3):
            clients.enter_context(start_request(patient, CHAT, SPINNING))
        busy = wait_until(lambda: len(found := spinning(patient)) == 3 and found)
        assert patient.complete(**completion())["choices"]
        for _ in range(7):
            clients.enter_context(start_request(patient, CHAT, SPINNING))
        wait_until(lambda: len(spinning(patient)) == 8)
        refusal = patient.http.post(COMPLETIONS, json=completion())
        assert refusal.status_code == 429 and "--max-queued-requests" in refusal.text
    wait_until(lambda: all(map(has_ended, busy)) and not spinning(patient))
    assert patient.complete(**completion())["choices"]


def test_large_bodies_are_counted_as_they_arrive_and_small_ones_pass(patient):
    large = completion(user="a" * (30 << 20))
    with ExitStack() as stack:
        clients = [stack.enter_context(start_request(patient, COMPLETIONS, large, 1)) for _ in range(5)]
        assert b" 429 " in clients[-1].recv(100)
        assert patient.complete(**completion())["choices"]
    wait_until(lambda: patient.http.post(COMPLETIONS, json=completion(user="a" * 10**6)).status_code == 200)


def test_a_sandbox_that_is_killed_from_outside_fails_nobody(server):
    expected = choices(server)
    (fork_server,) = server.children("elinvar.sandbox")
    for process in [*fork_server.children(), fork_server]:
        process.kill()
    assert choices(server) == expected


def test_a_stream_may_be_larger_than_the_limit_unless_it_is_left_unread(patient):
    """17,000 tokens with 100 alternatives each are over 20 MB."""
    body = completion(n=2, max_tokens=8500, logprobs=100)
    refusal = patient.http.post(COMPLETIONS, json=body)
    assert refusal.status_code == 400 and "--max-request-mb allows 20" in refusal.text

    def last_events(wait):
        with patient.http.stream("POST", COMPLETIONS, json=body | {"stream": True}) as response:
            wait()
            return [line for line in lines_of(response) if line.startswith("data: ")][-2:]

    last, done = last_events(wait=lambda: None)
    assert '"finish_reason":"length"' in last and done == "data: [DONE]"
    body["max_tokens"] = 100_000
    cancelled = 'elinvar_finished_samples_total{reason="cancelled"}'
    last, done = last_events(wait=lambda: wait_until(lambda: patient.metrics().get(cancelled), 200))
    assert "outgrown the 20 MB that --max-request-mb allows" in last and done == "data: [DONE]"


def test_a_triton_stream_goes_on_after_a_request_that_crashed_its_reader(server):
    guide = {
        "guided_decoding_guide_type": "ebnf_grammar",
        "guided_decoding_guide": hostile.crashing_grammar(),
    }
    with streaming(server) as stream:
        stream.send("bad", text_input="one", max_tokens=2, **guide)
        stream.send("good", text_input="one", max_tokens=2)
        bad, good = stream.until_final(2)
    assert "guided_decoding_guide crashed" in bad["error"] and good["id"] == "good"


def test_a_triton_request_can_be_stopped_while_it_is_prepared(server):
    slow = {"id": "slow", "text_input": "one", "max_tokens": 10**5, "end_id": -1}
    slow |= {"embedding_bias_words": ["a"] * 50_000, "embedding_bias_weights": [0.0] * 50_000}
    accepted = server.metrics().get('elinvar_requests_total{protocol="triton"}')
    with start_request(server, hostile.TRITON, slow) as client:
        wait_until(lambda: spinning(server))
        server.post(hostile.TRITON, id="slow", stop=True)
        assert b" 499 " in client.recv(100)
    assert server.metrics().get('elinvar_requests_total{protocol="triton"}') == accepted


def test_in_a_batch_only_the_hostile_rows_fail(model, tmp_path):
    rows = [
        chat(),
        CASES["crashing grammar"].make_body(),
        SPINNING,
        CASES["13G log-probabilities"].make_body(),
        chat(),
    ]
    source, output = tmp_path / "rows.jsonl", tmp_path / "results.jsonl"
    source.write_text("\n".join(json.dumps(row | {"id": index}) for index, row in enumerate(rows)))
    assert run("batch", model, source, "-o", output, "--max-prepare-seconds", 1).returncode == 0
    first, *failed, last = map(json.loads, output.read_text().splitlines())
    assert first["response"]["body"]["choices"] == last["response"]["body"]["choices"]
    causes = ["guided_grammar crashed", "messages took too long", "request would take"]
    for index, (row, cause) in enumerate(zip(failed, causes, strict=True), 1):
        assert (row["custom_id"], row["error"]["code"]) == (index, 400)
        assert row["error"]["message"].startswith(cause)


def test_a_crashing_grammar_raises_in_the_python_api(tiny_llm, tiny_model):
    crashing = SamplingParams(grammar=hostile.crashing_grammar())
    with pytest.raises(RequestError, match="grammar crashed"):
        tiny_llm.generate("one", crashing)

    async def run_async():
        before = set(psutil.Process().children())
        async with AsyncLLM(tiny_model) as llm:
            with pytest.raises(RequestError, match="grammar crashed"):
                await llm.generate("one", crashing)
            (output,) = await llm.generate("one", SamplingParams(choice=["yes"]))
        assert output.outputs[0].text == "yes" and set(psutil.Process().children()) <= before

    asyncio.run(run_async())
