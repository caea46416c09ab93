"""A real `elinvar` server in a process of its own, on loopback."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress

import httpx
import openai
import psutil

COMMAND = [sys.executable, "-m", "elinvar"]
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def run(*arguments, env=None, **options):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, env=os.environ | (env or {}), timeout=200, **options
    )


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result


def lines_of(response):
    """A stream's lines. httpx's own also end at U+0085 and U+2028, which a model may write."""
    rest = b""
    for chunk in response.iter_bytes():
        *lines, rest = (rest + chunk).split(b"\n")
        yield from (line.decode() for line in lines)


class Server:
    def __init__(self, process, log):
        self.process = process
        self._log = log
        self.banner = process.stdout.readline()
        several = re.match(r"Serving (\d+) models", self.banner)
        self.banner += "".join(
            process.stdout.readline() for _ in range(2 * int(several[1]) if several else 1)
        )
        found = re.search(r"https?://127\.0\.0\.1:\d+", self.banner)
        assert found, self.banner + self.log()
        self.url = found[0]
        self.grpc_address = (re.findall(r"gRPC at (\S+)", self.banner) or [None])[0]
        limits = httpx.Limits(max_connections=None)
        self.http = httpx.Client(base_url=self.url, timeout=200, limits=limits, trust_env=False)
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0)

    def log(self):
        return os.pread(self._log.fileno(), 1 << 24, 0).decode()

    def metrics(self):
        """Values by name, with any labels as they are written."""
        lines = self.http.get("/metrics").text.splitlines()
        return {
            name: float(value) for name, value in (line.rsplit(" ", 1) for line in lines if line[0] != "#")
        }

    def is_idle(self):
        metrics = self.metrics()
        return not any(
            metrics[f"elinvar_{name}"] for name in ("running_samples", "waiting_samples", "kv_used_tokens")
        )

    def worker(self):
        (child,) = wait_until(lambda: self.children("elinvar.worker"))
        return child

    @contextmanager
    def paused(self):
        """Its worker is suspended meanwhile."""
        worker = self.worker()
        worker.suspend()
        try:
            yield
        finally:
            worker.resume()

    def children(self, module):
        """The server's own children that run a module."""
        found = []
        for child in psutil.Process(self.process.pid).children():
            with suppress(psutil.NoSuchProcess):
                found += [child] if module in child.cmdline() else []
        return found

    def post(self, path, **body):
        response = self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return json.loads(response.text, parse_constant=_refuse_constant)

    def complete(self, **body):
        return self.post("/v1/completions", **body)

    def chat(self, content, **body):
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
        return self.post("/v1/chat/completions", messages=messages, **body)

    def stream(self, path, **body):
        """Yields each chunk, and checks that [DONE] ends them."""
        with self.http.stream("POST", path, json=body | {"stream": True}) as response:
            assert response.status_code == 200, response.read()
            for line in lines_of(response):
                if line == "data: [DONE]":
                    return
                if line.startswith("data: "):
                    yield json.loads(line[6:], parse_constant=_refuse_constant)
        raise AssertionError("the stream ended without [DONE]")


def serving(model, *flags, env=None, command=COMMAND):
    """`model` may be a list."""
    models = model if isinstance(model, list) else [model]
    return running([*command, "serve", *map(str, models), "--port", "0", *map(str, flags)], env)


@contextmanager
def running(arguments, env=None):
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            arguments, stdout=subprocess.PIPE, stderr=log, text=True, env=os.environ | (env or {})
        ) as process,
    ):
        try:
            server = Server(process, log)
            with server.http, server.client:
                yield server
            assert "Traceback" not in server.log(), server.log()
        finally:
            # Two signals skip draining, and still let a private Ray be cleaned up.
            process.terminate()
            process.send_signal(signal.SIGINT)
            try:
                process.wait(30)
            finally:
                process.kill()


def _refuse_constant(name):
    raise AssertionError(f"{name} is not JSON")
