"""Sandbox processes for an event loop."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any

from elinvar.errors import UnavailableError
from elinvar.sandbox.process import SandboxLostError, SandboxProcess
from elinvar.sandbox.sandbox import Sandbox

_PROCESSES = 8
_HEAVY_PROCESSES = 2
# A call that took longer may have left its process large, so the process is not kept.
_QUICK_SECONDS = 0.05
_IDLE_SECONDS = 10
_TRIES = 3


class SandboxPool:
    """Runs calls in processes that are forked as needed. Cancelling a call kills its process."""

    def __init__(self, sandbox: Sandbox, memory_bytes: int) -> None:
        self._sandbox = sandbox
        self._memory_bytes = memory_bytes
        self._threads = ThreadPoolExecutor(2 * _PROCESSES, "sandbox")
        self._slots = asyncio.Semaphore(_PROCESSES)
        self._heavy_slots = asyncio.Semaphore(_HEAVY_PROCESSES)
        self._idle: list[SandboxProcess] = []
        self._trimming: asyncio.TimerHandle | None = None

    async def run(
        self, function: Callable[..., Any], *arguments: Any, seconds: float, is_heavy: bool = False
    ) -> Any:
        """The call's result. Heavy calls wait for one another, so that light ones find a process."""
        async with self._heavy_slots if is_heavy else nullcontext(), self._slots:
            for _ in range(_TRIES):
                try:
                    return await self._run_once(function, arguments, seconds)
                except SandboxLostError:
                    self._trim(keep=0)
        raise UnavailableError("the processes that prepare requests keep being killed; memory may be short")

    def close(self) -> None:
        self._trim(keep=0)
        self._sandbox.close()
        self._threads.shutdown(wait=False)

    async def _run_once(self, function: Callable[..., Any], arguments: Any, seconds: float) -> Any:
        loop = asyncio.get_running_loop()
        if self._idle:
            process = self._idle.pop()
        else:
            process = await loop.run_in_executor(self._threads, self._sandbox.fork, self._memory_bytes)
        started = time.monotonic()
        call = self._threads.submit(process.call, function, *arguments, seconds=seconds)
        try:
            return await asyncio.wrap_future(call)
        finally:
            if call.done() and process.is_alive and time.monotonic() - started < _QUICK_SECONDS:
                self._keep(process)
            else:
                process.kill()
                call.add_done_callback(lambda _: process.close())

    def _keep(self, process: SandboxProcess) -> None:
        self._idle.append(process)
        if len(self._idle) > 1 and not self._trimming:
            self._trimming = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._trim, 1)

    def _trim(self, keep: int) -> None:
        if self._trimming:
            self._trimming.cancel()
        self._trimming = None
        while len(self._idle) > keep:
            self._idle.pop().close()
