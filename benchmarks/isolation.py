"""What one hostile request does to the others, on a tiny model, so that the server's own costs show.

    python -m benchmarks.isolation [--only TEXT] [--growth]

Each case of `tests/support/hostile.py` gets a new server. Other processes meanwhile run seeded streams,
poll /livez, and add up the memory (PSS) of the server and all its children. It fails if a stream or
/livez pauses for 0.25 s, memory grows by 300 MB, or a stream's bits change.

With --growth, it sends each kind of input at a usual size and at ten times that, five times in turns.
In proportion, time and memory grow ten times, give or take the noise; it fails at 15.
"""

import argparse
import gc
import json
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median

import httpx
import psutil

from tests.support import hostile
from tests.support.hostile import CHAT, COMPLETIONS, Case, chat, completion, text
from tests.support.server import Server, lines_of, serving

MAX_PAUSE = 0.25
MAX_GROWTH = 300e6
STREAM = {
    "prompt": "the one",
    "seed": 7,
    "max_tokens": 400,
    "ignore_eos": True,
    "logprobs": 1,
    "stream": True,
}
MAX_RATIO = 15
# Below these, a ratio says more about the noise than about the server.
LEAST_SECONDS = 0.02
LEAST_BYTES = 5e6


def _messages(role: str, count: int) -> dict:
    message = {"role": role, "content": "one", "tool_call_id": "a"}
    return {"messages": [message] * count}


def _tools(count: int) -> list[dict]:
    schema = {"type": "object", "properties": {"a": {"type": "string"}}}
    return [{"type": "function", "function": {"name": f"f{i}", "parameters": schema}} for i in range(count)]


def _schema(count: int) -> dict:
    properties = {f"p{i}": {"type": "string"} for i in range(count)}
    return {"type": "object", "properties": properties, "required": list(properties)}


# By name: a path, a usual size, and the body for a size.
GROWING: dict[str, tuple[str, int, Callable[[int], dict]]] = {
    "characters": ("/tokenize", 400_000, lambda size: {"prompt": text(size)}),
    "messages of one role": ("/tokenize", 5000, partial(_messages, "user")),
    "tool results": ("/tokenize", 5000, partial(_messages, "tool")),
    "tools": ("/tokenize", 500, lambda size: chat(tools=_tools(size))),
    "properties of a schema": (COMPLETIONS, 100, lambda size: completion(guided_json=_schema(size))),
    "token ids": ("/detokenize", 100_000, lambda size: {"tokens": hostile.ids(size)}),
    "prompts": (COMPLETIONS, 100, lambda size: completion(prompt=[f"one {i}" for i in range(size)])),
    "samples": (COMPLETIONS, 25, lambda size: completion(n=size, max_tokens=100)),
    "beams": (COMPLETIONS, 8, lambda size: completion(beam_width=size, max_tokens=50)),
    "log-probabilities": (CHAT, 10, lambda size: chat(n=8, max_tokens=500, logprobs=True, top_logprobs=size)),
    "stop strings": (
        COMPLETIONS,
        25,
        lambda size: completion(stop=[f"{i}" * 20 for i in range(size)], max_tokens=1000),
    ),
}


@dataclass
class Outcome:
    status: int
    seconds: float
    growth: float
    pause: float = 0.0
    first_token: float = 0.0
    livez: float = 0.0
    same_bits: bool = True


def _start_watcher() -> None:
    """Keeps this process's garbage collector from walking its modules in the middle of a stream."""
    gc.freeze()


def _stream(client: httpx.Client) -> tuple[list[object], float, float]:
    """A stream's choices, its time to the first token, and its longest pause after that."""
    choices, times = [], [time.monotonic()]
    with client.stream("POST", COMPLETIONS, json=STREAM) as response:
        for line in lines_of(response):
            if line.startswith("data: {"):
                choices.append(json.loads(line[6:]).get("choices"))
                times.append(time.monotonic())
    first, *pauses = (later - earlier for earlier, later in pairwise(times))
    return choices, first, max(pauses)


def _watch_streams(url: str, ready: Callable[[], None], done: Path) -> tuple[float, float, bool]:
    with httpx.Client(base_url=url, timeout=200, trust_env=False) as client:
        expected, _, _ = _stream(client)
        ready()
        longest_pause = longest_wait = 0.0
        same_bits = True
        # Keeping every stream would make this process's own garbage collector pause.
        while not (longest_wait and done.exists()):
            choices, wait, pause = _stream(client)
            longest_pause = max(longest_pause, pause)
            longest_wait = max(longest_wait, wait)
            same_bits &= choices == expected
    return longest_pause, longest_wait, same_bits


def _watch_livez(url: str, ready: Callable[[], None], done: Path) -> float:
    longest = 0.0
    with httpx.Client(base_url=url, timeout=200, trust_env=False) as client:
        client.get("/livez")
        ready()
        while not done.exists():
            started = time.monotonic()
            client.get("/livez").raise_for_status()
            longest = max(longest, time.monotonic() - started)
            time.sleep(0.02)
    return longest


def _watch_memory(pid: int, ready: Callable[[], None], done: Path) -> float:
    def total() -> int:
        size = 0
        for process in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
            with suppress(psutil.Error):
                size += process.memory_full_info().pss
        return size

    before = peak = total()
    ready()
    while not done.exists():
        time.sleep(0.02)
        peak = max(peak, total())
    return max(peak, total()) - before


@contextmanager
def _watching(pool: ProcessPoolExecutor, *watchers: Callable[..., object]) -> Iterator[list]:
    """Runs the watchers during the block. The list then holds their results."""
    results: list = []
    with tempfile.TemporaryDirectory() as folder:
        done = Path(folder, "done")
        futures = []
        try:
            for index, watcher in enumerate(watchers):
                ready = Path(folder, str(index))
                futures.append(pool.submit(watcher, ready.touch, done))
                while not ready.exists() and not futures[-1].done():
                    time.sleep(0.01)
            yield results
        finally:
            done.touch()
            results += [future.result() for future in futures]


def _measure(pool: ProcessPoolExecutor, server: Server, path: str, body: bytes, with_others: bool) -> Outcome:
    others = [partial(_watch_streams, server.url), partial(_watch_livez, server.url)] if with_others else []
    with _watching(pool, *others, partial(_watch_memory, server.process.pid)) as results:
        started = time.monotonic()
        status, _, _ = hostile.send(server, path, body)
        seconds = time.monotonic() - started
    if not with_others:
        return Outcome(status, seconds, *results)
    (pause, first_token, same_bits), livez, growth = results
    return Outcome(status, seconds, growth, pause, first_token, livez, same_bits)


def isolation(pool: ProcessPoolExecutor, model: Path, only: str) -> bool:
    print("| Request | Status | Seconds | Stream's pause | /livez | New stream's first token | MB | Bits |")
    print("|---|---|---|---|---|---|---|---|")
    passed = True
    several = [model, *hostile.write_pooling_models(model / "pooling")]
    for name, case in (hostile.CASES | hostile.POOLING_CASES).items():
        if only not in name:
            continue
        with serving(several if name in hostile.POOLING_CASES else model) as server:
            found = _measure(pool, server, case.path, case.body(), with_others=True)
        is_quick = max(found.pause, found.livez) < MAX_PAUSE
        is_fine = is_quick and found.growth < MAX_GROWTH and found.same_bits and found.status < 500
        passed &= is_fine
        print(
            f"| {name} | {found.status} | {found.seconds:.2f} | {found.pause:.3f} | {found.livez:.3f} | "
            f"{found.first_token:.3f} | {found.growth / 1e6:.0f} | {'same' if found.same_bits else 'OTHER'} |"
            + ("" if is_fine else " MISSED"),
            flush=True,
        )
    return passed


def growth(pool: ProcessPoolExecutor, model: Path, only: str) -> bool:
    print("| Input | Size | Seconds | At ten times | Median ratio | MB | At ten times |")
    print("|---|---|---|---|---|---|---|")
    passed = True
    for name, (path, size, make_body) in GROWING.items():
        if only not in name:
            continue
        with serving(model) as server:
            bodies = [Case(path, partial(make_body, each)).body() for each in (1, size, 10 * size)]
            measure = partial(_measure, pool, server, path, with_others=False)
            measure(bodies[0])
            rounds = [(measure(bodies[1]), measure(bodies[2])) for _ in range(5)]
        ratio = median(large.seconds / max(small.seconds, LEAST_SECONDS) for small, large in rounds)
        usual, tenfold = zip(*rounds, strict=True)
        seconds = [median(each.seconds for each in side) for side in (usual, tenfold)]
        sizes = [max(each.growth for each in side) for side in (usual, tenfold)]
        is_linear = ratio < MAX_RATIO and sizes[1] < MAX_RATIO * max(sizes[0], LEAST_BYTES)
        is_fine = is_linear and all(each.status == 200 for each in (*usual, *tenfold))
        passed &= is_fine
        print(
            f"| {name} | {size:,} | {seconds[0]:.2f} | {seconds[1]:.2f} | {ratio:.1f} | "
            f"{sizes[0] / 1e6:.0f} | {sizes[1] / 1e6:.0f} |" + ("" if is_fine else " MISSED"),
            flush=True,
        )
    return passed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", default="", help="Run the cases whose names have this text.")
    parser.add_argument("--growth", action="store_true")
    arguments = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(3, multiprocessing.get_context("spawn"), initializer=_start_watcher) as watchers,
    ):
        list(watchers.map(time.sleep, [1] * 3))  # They start now, and not during a measurement.
        run = growth if arguments.growth else isolation
        sys.exit(not run(watchers, hostile.write_model(Path(scratch)), arguments.only))
