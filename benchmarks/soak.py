"""Mixed protocols, disconnects, bad requests and killed workers, on loopback, for a bounded time.

    python -m benchmarks.soak [--model ID] [--seconds 600]

It fails if an answer differs from the undisturbed one, a KV block leaks, or memory keeps growing.
"""

import argparse
import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import psutil

from tests.support.server import SMALL_MODEL, Server, serving, wait_until
from tests.support.triton import decode, infer

CLIENTS = 6
PROMPTS = [f"Chapter {number}. " + "It was a dark and stormy night. " * number for number in range(8)]
MEMORY_GROWTH = 30e6


def _openai(server: Server, prompt: str) -> object:
    return [
        chunk["choices"]
        for chunk in server.stream("/v1/completions", prompt=prompt, seed=1, max_tokens=24, logprobs=1)
    ]


def _tgi(server: Server, prompt: str) -> object:
    return server.post(
        "/generate",
        inputs=prompt,
        parameters={"top_p": 0.9, "seed": 2, "max_new_tokens": 24, "details": True},
    )


def _triton(server: Server, prompt: str) -> object:
    return infer(server, text_input=prompt, max_tokens=12, beam_width=2, seed=3, return_log_probs=True)


def _jetstream(server: Server, prompt: str) -> object:
    return decode(server, prompt, max_tokens=24)


def _disconnect(server: Server, prompt: str) -> object:
    stream = server.stream("/v1/completions", prompt=prompt, seed=4, n=2, max_tokens=2000, ignore_eos=True)
    first = next(chunk["choices"] for chunk in stream if chunk["choices"][0]["index"] == 0)
    stream.close()
    return first


def _bad(server: Server, prompt: str) -> object:
    return server.http.post("/v1/completions", json={"prompt": prompt, "top_p": 7}).json()


KINDS = {kind.__name__[1:]: kind for kind in (_openai, _tgi, _triton, _jetstream, _disconnect, _bad)}


@dataclass
class Report:
    counts: Counter[str] = field(default_factory=Counter)
    problems: list[str] = field(default_factory=list)
    front_bytes: list[int] = field(default_factory=list)
    worker_bytes: list[int] = field(default_factory=list)


def soak(model: str, seconds: float, seconds_between_kills: float) -> Report:
    report = Report()
    with serving(model, "--quantization", "int8", "--kv-cache-tokens", 4096) as server:
        expected = {
            (name, prompt): kind(server, prompt) for name, kind in KINDS.items() for prompt in PROMPTS
        }
        deadline = time.monotonic() + seconds

        def client(seed: int) -> list[str]:
            rng, done = random.Random(seed), []
            while time.monotonic() < deadline:
                name, prompt = rng.choice(list(expected))
                if KINDS[name](server, prompt) != expected[name, prompt]:
                    report.problems.append(f"{name} gave another answer to {prompt!r}")
                done.append(name)
            return done

        with ThreadPoolExecutor(CLIENTS) as pool:
            clients = pool.map(client, range(CLIENTS))
            while time.monotonic() + seconds_between_kills < deadline:
                time.sleep(seconds_between_kills)
                wait_until(lambda: server.http.get("/health").status_code == 200)
                report.front_bytes.append(psutil.Process(server.process.pid).memory_info().rss)
                report.worker_bytes.append(server.worker().memory_info().rss)
                server.worker().kill()
                report.counts["kills"] += 1
            for done in clients:
                report.counts.update(done)
        wait_until(server.is_idle)
    if report.front_bytes[-1] - report.front_bytes[0] > MEMORY_GROWTH:
        report.problems.append(f"the server's memory grew: {report.front_bytes}")
    return report


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--seconds", type=float, default=600)
    arguments = parser.parse_args()
    found = soak(arguments.model, arguments.seconds, arguments.seconds / 12)
    print(dict(found.counts), *found.problems, sep="\n")
    for label, sizes in (("server", found.front_bytes), ("worker", found.worker_bytes)):
        print(f"{label} MB before each kill:", [round(size / 1e6) for size in sizes])
    sys.exit(bool(found.problems))
