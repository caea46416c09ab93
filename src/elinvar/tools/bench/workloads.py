"""The loads, and what is measured under them."""

import asyncio
import itertools
import math
import random
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

from elinvar.errors import SetupError
from elinvar.tools.bench.prompts import Prompts
from elinvar.tools.openai_client import Client, ServerError, Timing


@dataclass(frozen=True)
class Load:
    """A workload: `requests` are sent by `concurrency` clients, or arrive at random at `rate` a second."""

    input_tokens: int
    output_tokens: int
    concurrency: int = 1
    requests: int = 1
    rate: float | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and not 0 < value < float("inf"):
                raise SetupError(f"--{name.replace('_', '-')} must be above 0, not {value}")


STANDARD = {
    "solo": Load(16, 128),
    "prefill": Load(1024, 1),
    "crowd": Load(128, 128, concurrency=16, requests=16),
}
STALL_PROMPT = 3000
_STALL_STREAM = Load(16, 1024)
_TOKENS_BEFORE_STALL = 8


@dataclass(frozen=True)
class Spread:
    median: float
    p99: float
    longest: float


@dataclass(frozen=True)
class Result:
    """One workload's figures, with times in seconds.

    Under "stall", the pauses are the running stream's during the long prompt's prefill, and the other
    figures are that prompt's.
    """

    workload: str
    requests: int
    seconds: float
    prompt_tokens_per_second: float
    output_tokens_per_second: float
    first_token: Spread | None
    pause: Spread | None


async def measure(client: Client, prompts: Prompts, name: str, load: Load) -> Result:
    """Puts a load on the server, and times every token."""
    bodies = [_body(prompts, load) for _ in range(load.requests)]
    slots = asyncio.Semaphore(load.concurrency)
    gaps = random.Random(0)
    delays = itertools.accumulate(
        (gaps.expovariate(load.rate) if load.rate else 0 for _ in bodies), initial=0.0
    )

    async def send(body: dict[str, object], delay: float) -> Timing:
        await asyncio.sleep(delay)
        due = time.perf_counter()
        async with slots:
            # A request that is late for its arrival time has been waiting, and that counts.
            timing = Timing(due if load.rate else time.perf_counter())
            await client.stream(body, timing)
            return timing

    started = time.perf_counter()
    timings = await asyncio.gather(*map(send, bodies, delays))
    pauses = [b - a for timing in timings for a, b in itertools.pairwise(timing.arrivals)]
    return _result(name, load, timings, time.perf_counter() - started, pauses)


async def measure_stall(client: Client, prompts: Prompts) -> Result:
    """Times a running stream while a long prompt arrives."""
    stream = Timing(time.perf_counter())
    load = Load(STALL_PROMPT, 1)
    token_came = asyncio.Event()
    running = asyncio.create_task(client.stream(_body(prompts, _STALL_STREAM), stream, token_came.set))
    running.add_done_callback(lambda _: token_came.set())

    async def next_token() -> None:
        if running.done():
            running.result()
            raise ServerError("the running stream ended too early; the server must honour ignore_eos")
        token_came.clear()
        await token_came.wait()

    try:
        while len(stream.arrivals) < _TOKENS_BEFORE_STALL:
            await next_token()
        first = len(stream.arrivals) - 1
        long = Timing(time.perf_counter())
        await client.stream(_body(prompts, load), long)
        seconds = time.perf_counter() - long.sent
        while stream.arrivals[-1] < long.arrivals[0] and not running.done():
            await next_token()
    finally:
        running.cancel()
    pauses = [b - a for a, b in itertools.pairwise(stream.arrivals[first:]) if a < long.arrivals[0]]
    return _result("stall", load, [long], seconds, pauses)


def _body(prompts: Prompts, load: Load) -> dict[str, object]:
    prompt = prompts.take(load.input_tokens)
    return {"prompt": prompt, "max_tokens": load.output_tokens, "temperature": 0, "ignore_eos": True}


def _result(
    name: str, load: Load, timings: Sequence[Timing], seconds: float, pauses: Sequence[float]
) -> Result:
    prompt_tokens = sum(timing.prompt_tokens or load.input_tokens for timing in timings)
    output_tokens = sum(timing.output_tokens or len(timing.arrivals) for timing in timings)
    first_tokens = _spread([timing.arrivals[0] - timing.sent for timing in timings])
    return Result(
        name,
        len(timings),
        seconds,
        prompt_tokens / seconds,
        output_tokens / seconds,
        first_tokens,
        _spread(pauses),
    )


def _spread(values: Sequence[float]) -> Spread | None:
    if not values:
        return None
    ordered = sorted(values)
    p99_rank = math.ceil(99 * len(ordered) / 100)
    return Spread(statistics.median(ordered), ordered[p99_rank - 1], ordered[-1])
