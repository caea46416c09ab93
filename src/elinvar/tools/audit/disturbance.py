"""Checks that one request does no harm to those in flight."""

import asyncio
import itertools
import statistics
import time
from contextlib import suppress

from elinvar.tools.audit.answers import Reply, difference, text_difference
from elinvar.tools.audit.findings import Finding, failed, inconclusive, passed
from elinvar.tools.audit.probe import Probe, Request, gather_all, story, unseen_text
from elinvar.tools.openai_client import ServerError

_LEAD_CHUNKS = 6
"""Chunks that a stream delivers before it is disturbed."""
_LONG_PROMPT_WORDS = (1200, 500, 200)
_MISTAKES: list[dict[str, object]] = [
    {"temperature": -1},
    {"top_p": 7},
    {"seed": "seven"},
    {"logit_bias": {"99999999": 5}},
    {"stop": [7]},
    {"messages": [], "prompt": []},
    {"model": "no-such-model"},
]


class _TimedStream:
    """A stream that notes when its text arrives."""

    def __init__(self, probe: Probe, request: Request) -> None:
        self.arrivals: list[float] = []
        self._arrived = asyncio.Event()
        self.task = asyncio.create_task(probe.ask(request, self._note))
        self.task.add_done_callback(lambda _: self._arrived.set())

    async def wait_for(self, chunks: int) -> None:
        """Waits until this many chunks have arrived, or the stream has ended."""
        while len(self.arrivals) < chunks and not self.task.done():
            self._arrived.clear()
            await self._arrived.wait()

    def _note(self) -> None:
        self.arrivals.append(time.perf_counter())
        self._arrived.set()


async def pause(probe: Probe) -> Finding:
    """Checks that a long prompt does not stall a running stream.

    Shorter prompts are tried while the server refuses them as too long.
    """
    for words in _LONG_PROMPT_WORDS[:-1]:
        try:
            return await _pause(probe, words)
        except ServerError as error:
            if not error.is_refusal:
                raise
    return await _pause(probe, _LONG_PROMPT_WORDS[-1])


async def _pause(probe: Probe, words: int) -> Finding:
    long = probe.request(unseen_text(words), max_tokens=1)
    stream = _TimedStream(probe, probe.streamed(probe.request(story(10), max_tokens=400, **probe.ignore_eos)))
    try:
        await stream.wait_for(_LEAD_CHUNKS)
        before = len(stream.arrivals)
        sent = time.perf_counter()
        size = (await probe.ask(long)).usage.prompt_tokens
        done = time.perf_counter()
        await stream.wait_for(len(stream.arrivals) + 2)
    finally:
        stream.task.cancel()
        with suppress(asyncio.CancelledError):
            await stream.task

    gaps = [later - earlier for earlier, later in itertools.pairwise(stream.arrivals)]
    if before < _LEAD_CHUNKS or len(gaps) < before:
        return inconclusive("the stream ended before the long prompt was sent")
    usual = statistics.median(gaps[: before - 1])
    longest = max(gaps[before - 1 :])
    prompt = f"a prompt of {size} tokens" if size else f"a prompt of {words} words"
    evidence = f"{prompt} took {done - sent:.2f} s, and paused a stream for at most {longest:.2f} s"
    if longest - usual > probe.max_pause:
        return failed(evidence, long)
    if stream.arrivals[-1] < done:
        return inconclusive("the stream ended before the long prompt was read")
    return passed(evidence)


async def isolation(probe: Probe) -> Finding:
    """Checks that streams end normally beside bad requests."""
    requests = [probe.streamed(probe.request(story(number))) for number in (11, 12, 13)]
    alone = [await probe.ask(request) for request in requests]
    control = await gather_all(map(probe.ask, requests))
    # On a server whose answers vary anyway, a changed text is not the bad request's doing.
    steady = not any(difference(one.answer, other.answer) for one, other in zip(alone, control, strict=True))

    hello = probe.request("Hello", max_tokens=1)
    bad = [b'{"model": ', *(hello.body | mistake for mistake in _MISTAKES)]
    streams = [_TimedStream(probe, request) for request in requests]
    await gather_all(stream.wait_for(1) for stream in streams)
    # How a bad request itself is answered is not at issue.
    await asyncio.gather(*(probe.client.call(hello.path, body) for body in bad), return_exceptions=True)
    try:
        replies = await gather_all(stream.task for stream in streams)
        await probe.greet()
    except ServerError as error:
        return failed(f"a good request failed after {len(bad)} bad ones: {error}", probe.last_failed)

    for request, expected, reply in zip(requests, control, replies, strict=True):
        if _is_whole(expected) and not _is_whole(reply):
            return failed(f"a stream was cut off beside {len(bad)} bad requests", request)
        if steady and (change := text_difference(expected.answer, reply.answer)):
            return failed(f"an answer changed beside {len(bad)} bad requests", request, change)
    return passed(f"3 streams ended {'unchanged' if steady else 'normally'} beside {len(bad)} bad requests")


def _is_whole(reply: Reply) -> bool:
    return bool(reply.answer.text) and reply.answer.finish_reasons[-1:] in (["stop"], ["length"])
