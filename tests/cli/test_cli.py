import json
import re
import shlex
import signal
import socket

import psutil
import pytest

from elinvar import SamplingParams
from tests.support.server import run, serving, wait_until

# Nothing listens here, so the hub is unreachable without any traffic leaving the machine.
NO_NETWORK = {"HF_ENDPOINT": "http://127.0.0.1:9"}


def test_generate_continues_the_prompt_from_the_cache_alone(small_model):
    result = run(
        "generate",
        small_model,
        "--prompt",
        "one, two, three,",
        "--temperature",
        0,
        "--stop",
        " six",
        env=NO_NETWORK,
    )
    assert (result.returncode, result.stdout) == (0, " four, five,\n")
    assert "stop (' six')" in result.stderr


def test_generate_with_chat_reports_a_seed_that_replays(small_model, small_llm):
    result = run(
        "generate",
        small_model,
        "--chat",
        "--prompt",
        "-",
        "--max-tokens",
        12,
        input="Hi",
        env={"ELINVAR_QUANTIZATION": "int8"},
    )
    params = SamplingParams(seed=int(re.search(r"seed (\d+)", result.stderr)[1]), max_tokens=12)
    assert (
        result.stdout == small_llm.chat([{"role": "user", "content": "Hi"}], params)[0].outputs[0].text + "\n"
    )


def test_chat_remembers_the_conversation_until_cleared(small_model, small_llm):
    params = SamplingParams(temperature=0.6, top_p=0.9, repetition_penalty=1.05, seed=1, max_tokens=12)
    history, answers = [], []
    for line in ("Name a colour.", "Another."):
        history.append({"role": "user", "content": line})
        answers.append(small_llm.chat(history, params)[0].outputs[0].text)
        history.append({"role": "assistant", "content": answers[-1]})
    typed = "Name a colour.\nAnother.\n/clear\nName a colour.\n"
    result = run("chat", small_model, "--quantization", "int8", "--seed", 1, "--max-tokens", 12, input=typed)
    assert result.stdout == "\n".join([*answers, answers[0], ""])
    assert "temperature 0.6, top_p 0.9" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["serve", "./no/such/folder", "--port", "0"], "neither a folder, a file nor"),
        (["serve", "owner/absent", "--port", "0"], "could not be downloaded"),
        (["serve", "TINY", "--port", "0", "--max-model-len", "99999"], "the model's limit is 4096"),
        (["serve", "TINY", "--port", "0", "--kv-cache-tokens", "2000000000"], "GB is free"),
        (["serve", "TINY", "--threads", "0"], "--threads must be an integer from 1"),
        (["generate", "TINY", "--prompt", "a", "--top-p", "2"], "top_p must be a number from 0 to 1"),
        (["bench", "127.0.0.1:9"], "cannot be reached"),
    ],
)
def test_a_failure_is_one_line(tiny_model, arguments, words):
    result = run(*(tiny_model if argument == "TINY" else argument for argument in arguments), env=NO_NETWORK)
    assert result.returncode == 1
    assert words in result.stderr and result.stderr.count("\n") == 1


def test_a_busy_port_is_one_line(tiny_model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = run("serve", tiny_model, "--port", taken.getsockname()[1])
    assert result.returncode == 1
    assert re.fullmatch(r"elinvar: cannot listen on .*already in use.*--port.*\n", result.stderr)


def test_the_suggested_request_works(small_server):
    _, _, url, *_, body = shlex.split(small_server.banner.splitlines()[1])
    reply = small_server.http.post(url, json=json.loads(body) | {"max_tokens": 5})
    assert reply.json()["choices"][0]["message"]["content"]


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_worker_outlives_the_server(tiny_model, ending):
    with serving(
        tiny_model,
        env={
            "ELINVAR_PORT": "tcp://10.0.0.1:80",
            "ELINVAR_MAX_MODEL_LEN": "99",
            "ELINVAR_LOG_FORMAT": "text\r\n",
        },
    ) as server:
        assert server.http.get("/v1/models").json()["data"][0]["max_model_len"] == 99
        worker = server.worker()
        server.process.send_signal(ending)
        assert server.process.wait(30) == (-signal.SIGKILL if ending == signal.SIGKILL else 0)
        wait_until(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)


def test_an_idle_worker_sleeps(tiny_server):
    tiny_server.complete(prompt="a" * 100)
    worker = tiny_server.worker()
    threads = [psutil.Process(thread.id) for thread in worker.threads()]
    wait_until(lambda: all(thread.status() == psutil.STATUS_SLEEPING for thread in threads))
    switches = [thread.num_ctx_switches() for thread in threads]
    for _ in range(50):
        tiny_server.http.get("/v1/models")
    assert [thread.num_ctx_switches() for thread in threads] == switches


def test_bench_runs_the_four_workloads_and_a_load_of_ones_own(tiny_server):
    results = json.loads(run("bench", tiny_server.url + "/v1", "--json").stdout)
    assert [result["workload"] for result in results] == ["solo", "prefill", "crowd", "stall"]
    counts = [
        [round(r[f"{kind}_tokens_per_second"] * r["seconds"]) for kind in ("prompt", "output")]
        for r in results
    ]
    assert counts == [[16, 128], [1024, 1], [2048, 2048], [3000, 1]]
    assert 0 < results[2]["first_token"]["median"] <= results[2]["first_token"]["p99"]
    assert results[1]["pause"] is None and results[3]["pause"]["longest"] > 0
    table = run("bench", tiny_server.url, "--rate", 200, "--requests", 10, "--output-tokens", 5).stdout
    assert "custom" in table and "solo" not in table


def test_a_character_that_the_locale_lacks_is_escaped(tiny_model):
    flags = ["--prompt", "one", "--seed", 1, "--max-tokens", 30, "--ignore-eos"]
    text = run("generate", tiny_model, *flags).stdout
    escaped = run("generate", tiny_model, *flags, env={"PYTHONIOENCODING": "ascii"}).stdout
    assert text != escaped == text.encode("ascii", "backslashreplace").decode()
