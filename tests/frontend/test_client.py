"""What the engine's client counts, the order in which it sends, and whom it blames."""

import asyncio
import itertools
import signal

import psutil
import pytest

from elinvar import SamplingParams
from elinvar.frontend.blame import CrashRecord
from elinvar.frontend.client import EngineClient
from elinvar.request.options import EngineOptions
from elinvar.worker import launcher
from elinvar.worker.launcher import Exit
from elinvar.worker.messages import Turn
from tests.support.server import wait_until

KILL = Exit("was killed by signal 9", is_fault=False)
FAULT = Exit("was killed by signal 11", is_fault=True)


async def endings(subscription):
    return [
        event.finish_reason async for events in subscription for _, event in events if event.finish_reason
    ]


@pytest.mark.slow
def test_beams_count_and_a_small_submission_passes_a_large_one(tiny_model):
    async def check(client):
        def submit(prompts, **settings):
            return client.submit(client.input_processor.completions(prompts, SamplingParams(**settings)))

        beams = submit(["a", "b"], beam_width=5, n=2, max_tokens=3, ignore_eos=True)
        assert client.unfinished == 10
        assert await endings(beams) == ["length"] * 4
        assert client.unfinished == 0

        (replica,) = client.replicas
        worker = psutil.Process(replica._worker._process.pid)
        worker.suspend()
        large = submit([[200] * 2000] * 1500, max_tokens=1)
        small = submit(["a"], max_tokens=1, ignore_eos=True)
        while not replica.is_congested:
            await asyncio.sleep(0.01)
        assert client.pending > 1000
        worker.resume()
        assert await endings(small) == ["length"]
        assert large.unfinished > 1000
        large.cancel()
        assert client.pending == 0
        assert len(await endings(large)) == 1500
        assert client.unfinished == 0

    async def run():
        client = EngineClient(str(tiny_model), EngineOptions(worker_timeout=100))
        await client.start()
        try:
            await check(client)
        finally:
            client.close()
            await client.wait_closed()

    asyncio.run(run())


@pytest.mark.parametrize(
    ("blow", "oom_kills", "is_fault"),
    [
        (signal.SIGKILL, 0, False),
        (signal.SIGTERM, 1, False),
        (signal.SIGKILL, 1, True),
        (signal.SIGSEGV, 0, True),
    ],
)
def test_how_a_worker_ended_tells_a_fault_from_a_kill(monkeypatch, blow, oom_kills, is_fault):
    monkeypatch.setattr(launcher.system, "oom_kills", iter([0, oom_kills]).__next__)

    async def run():
        ended = asyncio.get_running_loop().create_future()
        worker = launcher.WorkerProcess(print, ended.set_result)
        await worker.connect()
        assert not worker.may_be_stopped
        worker._process.send_signal(blow)
        try:
            return await ended
        finally:
            worker.kill()

    assert asyncio.run(run()).is_fault == is_fault


def test_a_worker_that_is_suspended_or_gone_is_not_blamed_for_its_silence():
    worker = launcher.WorkerProcess(print, print)
    try:
        worker._process.send_signal(signal.SIGSTOP)
        wait_until(lambda: worker.may_be_stopped)
        worker._process.send_signal(signal.SIGCONT)
        wait_until(lambda: not worker.may_be_stopped)
    finally:
        worker.kill()
    asyncio.run(worker.wait())
    assert worker.may_be_stopped


def test_kills_blame_a_request_only_when_they_keep_coming_at_the_same_tokens():
    record = CrashRecord()
    for position in itertools.islice(itertools.cycle([5, 5, 5, 90]), 40):
        assert record.on_crash(KILL, Turn(0, position, position), 1) is None
    causes = [record.on_crash(KILL, Turn(0, first, first + 30), 1) for first in (0, 10, 20, 30)]
    assert causes[:3] == [None] * 3 and "at the same tokens" in causes[3]


def test_kills_between_which_a_request_goes_on_raise_no_suspicion():
    record = CrashRecord()
    for _ in range(200):
        assert record.on_crash(KILL, None, 2) is None and record.isolated_tokens(2) == 0
        for _ in range(8):
            record.on_token()


@pytest.mark.parametrize(("worker_exit", "count"), [(FAULT, 8), (KILL, 50)])
def test_crashes_in_nobodys_turn_come_to_an_end(worker_exit, count):
    record = CrashRecord()
    *earlier, last = [record.on_crash(worker_exit, None, 1) for _ in range(count)]
    assert not any(earlier) and f"{count} workers in a row were lost" in last
