"""A lost worker is invisible to clients."""

import json
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks import soak
from tests.support import tiny
from tests.support.crashes import BODIES, streams
from tests.support.server import serving, wait_until

LONG = [body | {"max_tokens": 2500} for body in BODIES]
# Python runs this in the server and in each worker. Token 77 in a prompt then crashes the step.
POISON = """
import os, sys
if "elinvar.worker" in sys.orig_argv:
    from elinvar.backend.cpu.backend import CpuProgram
    step = CpuProgram.step
    poisoned = lambda spans: any(span.tokens[-3:] == [77] * 3 for span in spans)
    CpuProgram.step = lambda self, *work: os._exit(9) if poisoned(work[0]) else step(self, *work)
"""


@pytest.fixture(scope="module")
def undisturbed(tiny_server):
    return streams(tiny_server, bodies=LONG)


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP])
def test_streams_go_on_unchanged(tiny_model, undisturbed, blow):
    with serving(tiny_model, "--worker-timeout", 2, "--speculate", "ngram") as server:
        worker, probes = server.worker(), []

        def disturb():
            worker.send_signal(blow)
            wait_until(lambda: server.http.get("/health").status_code == 503)
            probes.append(server.http.get("/livez").status_code)

        assert streams(server, disturb, LONG) == undisturbed
        assert probes == [200] and not worker.is_running()
        assert server.metrics()["elinvar_worker_restarts_total"] == 1
        assert server.http.get("/health").status_code == 200 and wait_until(server.is_idle)


@pytest.mark.slow
def test_whole_replies_and_beams_go_on_too(tiny_model, tiny_server):
    bodies = [
        LONG[0],
        {"prompt": "a", "use_beam_search": True, "n": 3, "seed": 0, "max_tokens": 600, "ignore_eos": True},
    ]
    with serving(tiny_model) as server, ThreadPoolExecutor(2) as pool:
        replies = [pool.submit(server.complete, **body) for body in bodies]
        wait_until(lambda: server.metrics().get('elinvar_requests_total{protocol="openai"}') == 2)
        server.worker().kill()
        assert [reply.result()["choices"] for reply in replies] == [
            tiny_server.complete(**body)["choices"] for body in bodies
        ]
        assert server.metrics()["elinvar_worker_restarts_total"] == 1


@pytest.mark.slow
def test_a_request_that_keeps_killing_workers_fails_alone(tiny_model, undisturbed, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(POISON)
    with serving(tiny_model, env={"PYTHONPATH": str(tmp_path)}) as server, ThreadPoolExecutor(1) as pool:
        poisoned = []

        def send():
            poisoned.append(pool.submit(server.http.post, "/v1/completions", json={"prompt": [77] * 3}))

        assert streams(server, send, LONG) == undisturbed
        assert (
            poisoned[0].result().status_code == 500 and "keeps ending the worker" in poisoned[0].result().text
        )
        assert server.complete(prompt="a")["choices"]


def test_a_worker_with_other_weights_is_not_accepted_and_the_server_comes_back(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    with serving(folder) as server:
        expected = server.complete(prompt="a", seed=0)["choices"]
        tiny.edit_json(folder / "config.json", rope_theta=5)
        server.worker().kill()
        wait_until(lambda: "files have changed" in server.log())
        assert server.http.get("/health").status_code == 503
        shutil.copy(tiny_model / "config.json", folder)
        assert server.complete(prompt="a", seed=0)["choices"] == expected


@pytest.mark.parametrize(("deadline", "finishes"), [(100, True), (0, False)])
def test_sigterm_drains_until_its_deadline(tiny_model, deadline, finishes):
    body = {"prompt": "a", "max_tokens": 1500, "ignore_eos": True}
    with serving(tiny_model, "--drain-seconds", deadline) as server:
        opened = [server.stream("/v1/completions", **body) for _ in range(8)]
        worker = server.worker()
        worker.suspend()
        with ThreadPoolExecutor(8) as pool:
            chunks = [pool.submit(list, stream) for stream in opened]
            wait_until(lambda: server.metrics().get('elinvar_requests_total{protocol="openai"}') == 8)
            server.process.terminate()
            if finishes:
                wait_until(lambda: server.http.get("/health").status_code == 503)
                assert server.http.post("/v1/completions", json=body).status_code == 503
                worker.resume()
        for *_, last in (each.result() for each in chunks):
            assert (
                last["choices"][0]["finish_reason"] == "length"
                if finishes
                else "shut down" in last["error"]["message"]
            )
        assert server.process.wait(30) == 0


@pytest.mark.parametrize("streamed", [True, False])
def test_draining_waits_for_a_client_that_is_behind(tiny_model, streamed):
    # Far more than the sockets hold, so the server is still writing when the engine is done.
    body = {"prompt": "a", "n": 16, "max_tokens": 1000, "ignore_eos": True, "logprobs": 40}
    with (
        serving(tiny_model, "--drain-seconds", 100) as server,
        server.http.stream("POST", "/v1/completions", json=body | {"stream": streamed}) as response,
    ):
        wait_until(lambda: server.metrics().get('elinvar_finished_samples_total{reason="length"}') == 16)
        server.process.terminate()
        with pytest.raises(subprocess.TimeoutExpired):
            server.process.wait(3.5)
        assert response.read().count(b'"finish_reason":"length"') == 16
        assert server.process.wait(30) == 0


@pytest.mark.slow
def test_a_short_soak(tiny_model):
    report = soak.soak(str(tiny_model), seconds=12, seconds_between_kills=4)
    assert not report.problems, json.dumps(report.problems[:5])
    assert report.counts["kills"] >= 2 and min(report.counts[kind] for kind in soak.KINDS) > 0
