"""How well the models of one server share the cores, over HTTP.

    python -m benchmarks.sharing [--chat MODEL] [--embedder MODEL] [--rounds N] [--only TEXT]

Each pair of loads runs alone and together, in turns. "Together" adds up the two rates, each as a share of
its rate alone, so 100% is the work that they would get done one after the other. Then a stream is timed while
10,000 texts are indexed, a short query beside other work, and the server's CPU while it is idle. It fails if
a pair is under 90%, a pause is over 0.4 s, or an idle worker runs.
"""

import argparse
import asyncio
import itertools
import random
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from statistics import linear_regression, median

import psutil
import uvloop

from benchmarks.machine import THREADS, processor
from benchmarks.servers import ELINVAR, prompts_for, serving
from elinvar.tools.bench.prompts import Prompts, sample_text
from elinvar.tools.openai_client import Client, Timing, connect

LEAST_SHARE = 0.9
LONGEST_PAUSE = 0.4
INDEXED_TEXTS = 10_000
TEXTS_PER_REQUEST = 16
TEXTS_PER_INDEXING_REQUEST = 1000
WARM_UP_SECONDS = 0.25
# Many short windows in turns withstand a machine whose speed drifts.
WINDOW_SECONDS = 1
IDLE_SECONDS = 3
QUERIES = 50

Count = Callable[[int], None]
Load = Callable[[Count], Awaitable[None]]
"""Runs until it is cancelled, and counts the work that it gets done."""


class Loads:
    def __init__(self, client: Client, prompts: Prompts) -> None:
        self._client = client
        self._prompts = prompts
        self._words = sample_text().split()
        self._random = random.Random(0)

    async def streams(self, model: str, clients: int, count: Count) -> None:
        """Counts tokens."""
        await _repeat(clients, lambda: self._complete(model, 16, 64, partial(count, 1)))

    async def prefill(self, model: str, count: Count) -> None:
        """Counts prompts."""
        await _repeat(2, lambda: self._complete(model, 48, 1, partial(count, 1)))

    async def embedding(self, count: Count) -> None:
        """Counts tokens."""

        async def embed() -> None:
            count(await self.embed(self.texts(TEXTS_PER_REQUEST)))

        await _repeat(2, embed)

    async def long_stream(self, timing: Timing) -> None:
        """Streams one after another, whose tokens all go into `timing`."""
        await _repeat(1, lambda: self._client.stream(self._body("chat", 16, 1024), timing))

    async def index(self) -> None:
        for _ in range(INDEXED_TEXTS // TEXTS_PER_INDEXING_REQUEST):
            await self.embed(self.texts(TEXTS_PER_INDEXING_REQUEST))

    async def query_seconds(self) -> list[float]:
        seconds = []
        for _ in range(QUERIES):
            await asyncio.sleep(0.02)
            started = time.perf_counter()
            await self.embed(["How do I open a file?"])
            seconds.append(time.perf_counter() - started)
        return seconds

    async def embed(self, texts: list[str]) -> int:
        body = {"model": "embedder", "input": texts, "encoding_format": "base64"}
        return int((await self._client.call("/v1/embeddings", body))["usage"]["prompt_tokens"])

    def texts(self, count: int) -> list[str]:
        """Of 3 to 30 words."""
        starts = [self._random.randrange(len(self._words) - 30) for _ in range(count)]
        return [" ".join(self._words[start : start + self._random.randint(3, 30)]) for start in starts]

    async def _complete(self, model: str, prompt: int, answer: int, on_token: Callable[[], None]) -> None:
        await self._client.stream(self._body(model, prompt, answer), Timing(0), on_token)

    def _body(self, model: str, prompt: int, answer: int) -> dict[str, object]:
        return {
            "model": model,
            "prompt": self._prompts.take(prompt),
            "max_tokens": answer,
            "ignore_eos": True,
        }


async def _repeat(clients: int, request: Callable[[], Awaitable[None]]) -> None:
    async def client() -> None:
        while True:
            await request()

    async with asyncio.TaskGroup() as group:
        for _ in range(clients):
            group.create_task(client())


@asynccontextmanager
async def _running(*loads: Awaitable[None]) -> AsyncIterator[None]:
    tasks = [asyncio.ensure_future(load) for load in loads]
    await asyncio.sleep(WARM_UP_SECONDS)
    yield
    for task in tasks:
        if not task.cancel():
            task.result()
    await asyncio.gather(*tasks, return_exceptions=True)


async def _rates(*loads: Load) -> list[float]:
    """Each load's work a second."""
    counts: list[list[tuple[float, int]]] = [[] for _ in loads]

    def count(index: int, work: int) -> None:
        counts[index].append((time.perf_counter(), work))

    async with _running(*(load(partial(count, index)) for index, load in enumerate(loads))):
        for each in counts:
            each.clear()
        await asyncio.sleep(WINDOW_SECONDS)
    return [_slope(each) for each in counts]


def _slope(counts: list[tuple[float, int]]) -> float:
    """Of the work so far over time. A plain quotient would depend on where the window cuts the requests."""
    times, works = zip(*counts, strict=True)
    return linear_regression(times, list(itertools.accumulate(works))).slope


async def pairs(loads: Loads, rounds: int, only: str) -> bool:
    stream = partial(loads.streams, "chat", 1)
    cases: dict[str, tuple[Load, Load]] = {
        "stream, stream": (stream, partial(loads.streams, "other", 1)),
        "8 streams, prefill": (partial(loads.streams, "chat", 8), partial(loads.prefill, "other")),
        "stream, embedding": (stream, loads.embedding),
    }
    print("| Loads | First | Second | Together | Lowest round |")
    print("|---|---|---|---|---|")
    passed = True
    for name, pair in cases.items():
        if only not in name:
            continue
        shares = []
        for _ in range(rounds):
            (first,) = await _rates(pair[0])
            together = await _rates(*pair)
            (second,) = await _rates(pair[1])
            shares.append((together[0] / first, together[1] / second))
        totals = [sum(each) for each in shares]
        figures = [*map(median, zip(*shares, strict=True)), median(totals), min(totals)]
        print(f"| {name} | {' | '.join(f'{figure:.0%}' for figure in figures)} |", flush=True)
        passed &= median(totals) >= LEAST_SHARE
    return passed


async def indexing(loads: Loads) -> bool:
    """The wait for each new stream's first token counts as a pause too."""
    timing = Timing(0)
    async with _running(loads.long_stream(timing)):
        started = time.perf_counter()
        await loads.index()
        seconds = time.perf_counter() - started
    pauses = [later - earlier for earlier, later in itertools.pairwise(timing.arrivals) if later > started]
    print(
        f"Indexing {INDEXED_TEXTS:,} texts beside a stream: {seconds:.1f} s; the stream's median pause "
        f"{median(pauses):.3f} s, and its longest {max(pauses):.3f} s",
        flush=True,
    )
    return max(pauses) <= LONGEST_PAUSE


async def queries(loads: Loads) -> None:
    backgrounds: dict[str, list[Callable[[], Awaitable[None]]]] = {
        "alone": [],
        "beside a stream": [partial(loads.long_stream, Timing(0))],
        "beside indexing": [partial(_repeat, 1, loads.index)],
    }
    for name, background in backgrounds.items():
        async with _running(*(start() for start in background)):
            seconds = await loads.query_seconds()
        print(f"A short query {name}: {1e3 * median(seconds):.1f} ms, at most {1e3 * max(seconds):.0f} ms")


async def idle(pid: int) -> bool:
    """Counts the times that the workers' threads were scheduled, which is finer than their CPU time."""
    workers = [child for child in psutil.Process(pid).children() if "elinvar.worker" in child.cmdline()]
    threads = [psutil.Process(thread.id) for worker in workers for thread in worker.threads()]
    await asyncio.sleep(IDLE_SECONDS)  # The heartbeats' last sleep ends.
    before = sum(sum(thread.num_ctx_switches()) for thread in threads)
    await asyncio.sleep(IDLE_SECONDS)
    wakings = sum(sum(thread.num_ctx_switches()) for thread in threads) - before
    print(f"Idle for {IDLE_SECONDS} s: the {len(workers)} workers' threads woke {wakings} times")
    return not wakings


async def measure(url: str, pid: int, prompts: Prompts, rounds: int, only: str) -> bool:
    async with connect(url, None, None) as client:
        loads = Loads(client, prompts)
        passed = await pairs(loads, rounds, only)
        if only in "indexing":
            passed &= await indexing(loads)
        if only in "queries":
            await queries(loads)
    if only in "idle":
        passed &= await idle(pid)
    return passed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--chat", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="It is served twice.")
    parser.add_argument("--embedder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--only", default="", help="A pair's name, or indexing, queries or idle.")
    arguments = parser.parse_args()
    models = [f"chat={arguments.chat}", f"other={arguments.chat}", f"embedder={arguments.embedder}"]
    print(f"{processor()}, {THREADS} threads")
    with serving([*ELINVAR, "serve", *models, "--quantization", "int8"]) as server:
        run = measure(server.url, server.pid, prompts_for(arguments.chat), arguments.rounds, arguments.only)
        sys.exit(not uvloop.run(run))
