"""A real server on the portable path, in processes that lack what only Linux has, gives the usual bits."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest

from elinvar import SamplingParams
from elinvar.sandbox import Sandbox, SandboxError
from tests.support import mischief
from tests.support.connections import connect
from tests.support.linux_only import unlike_linux
from tests.support.server import serving, wait_until
from tests.support.triton import decode

PROMPT = "one, two,"
SETTINGS = {"max_tokens": 200, "ignore_eos": True, "seed": 1, "logprobs": 1}
MODELS = ["first", "second"]


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    return unlike_linux(tmp_path_factory.mktemp("site"))


@pytest.fixture(scope="module")
def server(tiny_model, environment):
    models = [f"{name}={tiny_model}" for name in MODELS]
    with serving(models, "--client-timeout", 0.5, env=environment) as started:
        yield started


@pytest.fixture(scope="module")
def usual(tiny_llm):
    """The text and the log-probabilities from this process, which takes this system's own path."""
    (sample,) = tiny_llm.generate([PROMPT], SamplingParams(**SETTINGS))[0].outputs
    return sample.text, [each.logprob for each in sample.logprobs]


def joined(chunks):
    choices = [chunk["choices"][0] for chunk in chunks]
    logprobs = [
        value for choice in choices if choice["logprobs"] for value in choice["logprobs"]["token_logprobs"]
    ]
    return "".join(choice["text"] for choice in choices), logprobs


def stream(server, model):
    return server.stream("/v1/completions", model=model, prompt=PROMPT, **SETTINGS)


def test_the_environment_hides_linux(environment):
    code = """
import asyncio, mmap, os, select, socket
from elinvar import system
names = [(os, "eventfd"), (mmap, "MADV_HUGEPAGE"), (select, "epoll"), (socket, "TCP_USER_TIMEOUT")]
print(system.usable_cores.__module__, any(hasattr(*each) for each in names))
"""
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert printed.split() == ["elinvar.system.portable", "False"]


def test_two_models_take_turns_on_the_cores(server, usual):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda model: joined(stream(server, model)), MODELS * 2)) == [usual] * 4


def test_grpc_reaches_its_private_port(server, tiny_llm):
    (sample,) = tiny_llm.generate([PROMPT], SamplingParams(temperature=0, max_tokens=10))[0].outputs
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda _: decode(server, PROMPT), range(4)))
    assert answers == [[(sample.text, list(sample.token_ids))]] * 4


def test_a_grammar_is_followed_in_a_sandbox(server):
    schema = {"type": "json_schema", "json_schema": {"name": "word", "schema": {"enum": ["spring"]}}}
    reply = server.chat("one", model="first", response_format=schema, max_tokens=100, seed=1)
    assert json.loads(reply["choices"][0]["message"]["content"]) == "spring"


def test_a_stream_survives_its_worker(server, usual):
    workers = server.children("elinvar.worker")
    chunks = stream(server, "second")
    first = next(chunks)
    for worker in workers:
        worker.kill()
    assert joined([first, *chunks]) == joined(stream(server, "first")) == usual
    assert len(workers) == 2 and not set(workers) & set(server.children("elinvar.worker"))


def test_a_client_that_never_reads_is_dropped_and_an_idle_one_is_not(server):
    def is_open(client):
        sockets = psutil.Process(server.process.pid).net_connections()
        return client.getsockname() in [each.raddr for each in sockets]

    get = b"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n"
    with connect(server.url) as idle, connect(server.url) as deaf:
        idle.sendall(get)
        deaf.sendall(get * 2000)  # The replies are far more than the kernel holds.
        wait_until(lambda: is_open(deaf))
        wait_until(lambda: not is_open(deaf))
        assert is_open(idle)


def test_a_sandbox_process_keeps_to_its_memory_and_its_time(environment, monkeypatch):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.syspath_prepend(environment["PYTHONPATH"].split(os.pathsep)[0])  # Its children's too.
    with closing(Sandbox()) as sandbox:
        sandbox.load(list, "a")
        with closing(sandbox.fork(100 << 20)) as bystander:
            for call, seconds, cause in [(mischief.hoard, 30, "memory"), (mischief.spin, 0.05, "time")]:
                with closing(sandbox.fork(100 << 20)) as process, pytest.raises(SandboxError) as raised:
                    process.call(call, seconds=seconds)
                assert raised.value.cause == cause
            assert bystander.call(mischief.append, "b", seconds=5) == ["a", "b"]
