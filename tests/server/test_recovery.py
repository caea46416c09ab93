"""A lost worker is invisible to clients."""

import json
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import tritonclient.grpc

from benchmarks import soak
from tests.support import tiny
from tests.support.connections import connect, open_request
from tests.support.crashes import BODIES, streams
from tests.support.server import serving, wait_until

LONG = [body | {"max_tokens": 2500} for body in BODIES]
BEAMS = {"prompt": "a", "use_beam_search": True, "n": 3, "seed": 0, "max_tokens": 600, "ignore_eos": True}
# Python runs this in the server and in each worker. A forward pass then crashes if it has the
# position FROM or a later one of a sequence whose prompt is three times token 77. With token 78, the
# task that starts its sample does.
POISON = """
import ctypes, os, signal, sys
if "elinvar.worker" in sys.orig_argv:
    from elinvar.engine.engine import Engine
    run = Engine._run
    def poisoned(self, batch, *rest):
        if any(list(each.sequence.tokens[:3]) == [77] * 3 and each.end > FROM for each in batch.chunks):
            CRASH
        return run(self, batch, *rest)
    Engine._run = poisoned
    from elinvar.engine.jobs.sampling import Sampling
    begin = Sampling._begin
    def poisoned_task(self, sequence):
        if list(sequence.tokens[:3]) == [78] * 3:
            CRASH
        yield from begin(self, sequence)
    Sampling._begin = poisoned_task
"""
# A server whose /livez never returns.
STUCK = """
import asyncio, logging, time
from elinvar.cli.main import main
from elinvar.server import app
async def stuck(*arguments):
    logging.warning("stuck")
    STUCK
app.liveness = stuck
main()
"""


@pytest.fixture(scope="module")
def undisturbed(tiny_server):
    return streams(tiny_server, bodies=LONG)


@pytest.fixture(scope="module")
def undisturbed_beams(tiny_server):
    return tiny_server.complete(**BEAMS)["choices"]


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
def test_whole_replies_and_beams_go_on_too(tiny_model, tiny_server, undisturbed_beams):
    bodies = [LONG[0], BEAMS]
    with serving(tiny_model) as server, ThreadPoolExecutor(2) as pool:
        replies = [pool.submit(server.complete, **body) for body in bodies]
        wait_until(lambda: server.metrics().get('elinvar_requests_total{protocol="openai"}') == 2)
        server.worker().kill()
        whole, beams = (reply.result()["choices"] for reply in replies)
        assert whole == tiny_server.complete(**LONG[0])["choices"]
        assert beams == undisturbed_beams
        assert server.metrics()["elinvar_worker_restarts_total"] == 1


@pytest.mark.slow
def test_a_hybrids_streams_go_on_unchanged(hybrid_model):
    bodies = [body | {"max_tokens": 800} for body in BODIES]
    with serving(hybrid_model, "--speculate", "ngram", "--state-snapshots", 8, "--threads", 1) as server:
        disturbed = streams(server, server.worker().kill, bodies)
        assert disturbed == streams(server, bodies=bodies)
        metrics = server.metrics()
    assert metrics["elinvar_worker_restarts_total"] == 1
    assert 0 < metrics["elinvar_state_snapshots"] <= metrics["elinvar_state_max_snapshots"] == 8
    assert metrics["elinvar_state_slots"] > 0


def restarts(server):
    return server.metrics()["elinvar_worker_restarts_total"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("crash", "position", "change", "cause", "most_restarts"),
    [
        ("os._exit(9)", 0, {}, "keeps ending the worker process, which exited with status 9", 3),
        ("os._exit(9)", 0, {"prompt": [78] * 3}, "exited with status 9", 3),
        ("ctypes.string_at(0)", 200, {"n": 2}, "was killed by signal 11", 4),
        ("ctypes.PyDLL(None).sleep(1000)", 0, {}, "fell silent", 3),
        (
            "os.kill(os.getpid(), signal.SIGKILL)",
            50,
            BEAMS | {"prompt": [77] * 3},
            "signal 9 4 times in a row at the same",
            6,
        ),
    ],
    ids=["exit", "between steps", "late fault", "hang", "kill in a beam search"],
)
def test_a_request_that_keeps_killing_workers_fails_alone(
    tiny_model, undisturbed, undisturbed_beams, tmp_path, crash, position, change, cause, most_restarts
):
    (tmp_path / "sitecustomize.py").write_text(POISON.replace("CRASH", crash).replace("FROM", str(position)))
    poison = {"prompt": [77] * 3, "max_tokens": 300, "ignore_eos": True} | change
    with (
        serving(tiny_model, "--worker-timeout", 2, env={"PYTHONPATH": str(tmp_path)}) as server,
        ThreadPoolExecutor(2) as pool,
    ):
        replies = []

        def send():
            replies.append(pool.submit(server.complete, **BEAMS))
            replies.append(pool.submit(server.http.post, "/v1/completions", json=poison))

        assert streams(server, send, LONG) == undisturbed
        beams, poisoned = (reply.result() for reply in replies)
        assert beams["choices"] == undisturbed_beams
        assert poisoned.status_code == 500 and cause in poisoned.text
        assert restarts(server) <= most_restarts
        assert server.complete(prompt="a")["choices"]


@pytest.mark.slow
def test_kills_from_outside_blame_nobody_and_hold_nobody_back(tmp_path):
    folder = tiny.write_model(tmp_path, max_position_embeddings=2**17, num_hidden_layers=1)
    endless = BEAMS | {"max_tokens": 10**5}
    blows = [signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP, signal.SIGKILL, signal.SIGKILL, signal.SIGKILL]
    with (
        serving(folder, "--worker-timeout", 2) as server,
        open_request(server, **endless),
        open_request(server, **endless | {"prompt": "b"}),
    ):
        expected = server.complete(prompt="c", seed=0)["choices"]
        for count, blow in enumerate(blows, 1):
            server.worker().send_signal(blow)
            assert server.complete(prompt="c", seed=0)["choices"] == expected
            wait_until(lambda count=count: restarts(server) == count)
            steps = server.metrics()["elinvar_steps_total"]
            wait_until(lambda steps=steps: server.metrics()["elinvar_steps_total"] > steps)
        assert 'elinvar_finished_samples_total{reason="error"}' not in server.metrics()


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


@pytest.mark.slow
def test_liveness_fails_while_no_worker_can_start(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    with serving(folder) as server, tritonclient.grpc.InferenceServerClient(server.grpc_address) as triton:
        tiny.edit_json(folder / "config.json", rope_theta=5)
        server.worker().kill()
        waited, refused = (server.http.post("/v1/completions", json={"prompt": "a"}) for _ in range(2))
        replies = [waited, refused, server.http.get("/livez"), server.http.get("/v2/health/live")]
        assert [reply.status_code for reply in replies] == [500, 503, 503, 503]
        assert all("files have changed (model or recipe)" in reply.text for reply in replies)
        assert not triton.is_server_live()
        shutil.copy(tiny_model / "config.json", folder)
        wait_until(triton.is_server_live)
        assert server.complete(prompt="a")["choices"]


@pytest.mark.slow
@pytest.mark.parametrize("stuck", ["time.sleep(1000)", "await asyncio.to_thread(time.sleep, 1000)"])
def test_a_second_signal_ends_a_server_that_is_stuck(tiny_model, stuck):
    command = [sys.executable, "-c", STUCK.replace("STUCK", stuck)]
    with serving(tiny_model, command=command) as server, connect(server.url) as client:
        worker = server.worker()
        client.sendall(b"GET /livez HTTP/1.1\r\n\r\n")
        wait_until(lambda: "stuck" in server.log())
        # Signals that are sent together may arrive as one.
        wait_until(lambda: server.process.terminate() or server.process.poll() is not None)
        assert server.process.returncode == 0
        wait_until(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)


@pytest.mark.parametrize(("deadline", "finishes"), [(100, True), (0, False)])
def test_sigterm_drains_until_its_deadline(tiny_model, deadline, finishes):
    body = {"prompt": "a", "seed": 0, "max_tokens": 1500, "ignore_eos": True}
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
@pytest.mark.slow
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
