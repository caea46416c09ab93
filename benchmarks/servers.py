"""Starts a server on loopback, and puts loads on it."""

import json
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import uvloop

from benchmarks.machine import THREADS, work_path
from elinvar.checkpoint.locate import locate
from elinvar.text.tokenizer import Tokenizer
from elinvar.tools.bench.prompts import Prompts, sample_text
from elinvar.tools.bench.workloads import Load, Result, measure, measure_stall
from elinvar.tools.openai_client import connect

ELINVAR = [sys.executable, "-m", "elinvar"]
WARM_UP = Load(32, 8, concurrency=16, requests=16)
LONG = Load(8000, 1)
DECODED_TOKENS = 48


@dataclass(frozen=True)
class Server:
    url: str
    pid: int
    seconds_to_start: float

    def run(self, prompts: Prompts, load: Load | None) -> Result:
        """None is the stall workload."""

        async def run() -> Result:
            async with connect(self.url, None, None) as client:
                return await (measure(client, prompts, "", load) if load else measure_stall(client, prompts))

        return uvloop.run(run())

    def seconds(self, prompts: Prompts, load: Load) -> float:
        result = self.run(prompts, load)
        assert round(result.output_tokens_per_second * result.seconds) == load.requests * load.output_tokens
        return result.seconds

    def decoding_rate(self, context: list[int]) -> float:
        """One stream's tokens a second after this very prompt, whose reading does not count."""
        same: Any = SimpleNamespace(take=lambda count: context)
        return 1 / self.run(same, Load(len(context), DECODED_TOKENS)).pause.median

    def post(self, path: str, **body: object) -> Any:
        return json.loads(self.send(path, **body))

    def send(self, path: str, **body: object) -> bytes:
        headers = {"Content-Type": "application/json"}
        with _direct().open(
            urllib.request.Request(self.url + path, json.dumps(body).encode(), headers)
        ) as reply:
            return bytes(reply.read())


def prompts_for(model: str) -> Prompts:
    return Prompts(Tokenizer(locate(model)).encode(sample_text()), seed=0)


def counted_tokens(load: Load) -> int:
    """The tokens that a workload's rate counts."""
    return load.input_tokens if load.output_tokens == 1 else load.requests * load.output_tokens


def elinvar_command(
    model: str, quantization: str, *flags: str, program: list[str] = ELINVAR, threads: int = THREADS
) -> list[str]:
    return [*program, "serve", model, "--quantization", quantization, "--threads", str(threads), *flags]


@contextmanager
def serving(command: list[str]) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, started = f"http://127.0.0.1:{port}", time.perf_counter()
    with (
        work_path("servers.log").open("ab") as log,
        subprocess.Popen([*command, "--port", str(port)], stdout=log, stderr=log) as process,
    ):
        try:
            while not _is_healthy(url):
                if process.poll() is not None:
                    raise RuntimeError(f"{command[0]} did not start; see {log.name}")
                time.sleep(0.03)
            yield Server(url, process.pid, time.perf_counter() - started)
        finally:
            process.terminate()


def _direct() -> urllib.request.OpenerDirector:
    return urllib.request.build_opener(urllib.request.ProxyHandler({}))


def _is_healthy(url: str) -> bool:
    with suppress(OSError), _direct().open(f"{url}/health"):
        return True
    return False
