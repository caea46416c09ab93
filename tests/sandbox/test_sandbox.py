"""A call in a sandbox can end its own process, and nothing else."""

import asyncio
from contextlib import closing

import psutil
import pytest

from elinvar.errors import RequestError, UnavailableError
from elinvar.sandbox import Sandbox, SandboxError, SandboxLostError
from elinvar.sandbox.pool import SandboxPool
from tests.support import mischief
from tests.support.processes import has_ended
from tests.support.server import wait_until

MEMORY = 100 << 20


@pytest.fixture(scope="module")
def sandbox():
    with closing(Sandbox()) as sandbox:
        sandbox.load(list, "a")
        yield sandbox


def test_each_process_has_its_own_copy_of_the_state(sandbox):
    with closing(sandbox.fork(MEMORY)) as first, closing(sandbox.fork(MEMORY)) as second:
        large = b"x" * (5 << 20)
        assert first.call(mischief.append, large, seconds=5) == ["a", large]
        assert first.call(mischief.append, "c", seconds=5) == ["a", large, "c"]
        assert second.call(mischief.append, "d", seconds=5) == ["a", "d"]


def test_errors_come_back_and_the_process_goes_on(sandbox):
    with closing(sandbox.fork(MEMORY)) as process:
        with pytest.raises(RequestError, match="field is wrong"):
            process.call(mischief.refuse, seconds=5)
        with pytest.raises(RuntimeError, match="KeyError: 'a bug'"):
            process.call(mischief.bug, seconds=5)
        assert process.call(mischief.append, "b", seconds=5) == ["a", "b"]


@pytest.mark.parametrize(
    ("call", "seconds", "cause"),
    [("crash", 5, "crash"), ("recurse", 5, "crash"), ("allocate", 5, "memory"), ("spin", 0.05, "time")],
)
def test_an_ending_names_its_cause(sandbox, call, seconds, cause):
    with closing(sandbox.fork(MEMORY)) as process, pytest.raises(SandboxError) as raised:
        process.call(getattr(mischief, call), seconds=seconds)
    assert raised.value.cause == cause


def test_a_kill_from_outside_blames_nobody_and_a_lost_fork_server_is_replaced(sandbox):
    with closing(sandbox.fork(MEMORY)) as process:
        for pid in process.call(mischief.pids, seconds=5):
            psutil.Process(pid).kill()
        with pytest.raises(SandboxLostError):
            process.call(mischief.pids, seconds=5)
    with closing(sandbox.fork(MEMORY)) as process:
        assert process.call(mischief.append, "b", seconds=5) == ["a", "b"]


def test_a_pool_kills_what_is_cancelled_and_serves_light_calls_beside_heavy_ones():
    async def scenario(pool):
        _, parent = await pool.run(mischief.pids, seconds=5)
        server = psutil.Process(parent)
        heavy = [asyncio.create_task(pool.run(mischief.spin, seconds=200, is_heavy=True)) for _ in range(20)]
        await asyncio.sleep(0)
        assert (await pool.run(mischief.pids, seconds=5))[1] == parent
        for task in heavy:
            task.cancel()
        await asyncio.wait(heavy)
        await asyncio.to_thread(wait_until, lambda: len(server.children()) <= 1)
        for child in server.children():
            child.kill()
        assert (await pool.run(mischief.pids, seconds=5))[1] == parent
        return [server, *server.children()]

    sandbox = Sandbox()
    with closing(SandboxPool(sandbox, MEMORY)) as pool:
        family = asyncio.run(scenario(pool))
    assert wait_until(lambda: all(map(has_ended, family)))
    with pytest.raises(UnavailableError, match="closed"):
        sandbox.fork(MEMORY)
