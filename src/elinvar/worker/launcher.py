"""The frontend's end of a worker process."""

import asyncio
import contextlib
import signal
import socket
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import NamedTuple, Protocol, cast

import psutil

from elinvar import system
from elinvar.sandbox.spawn import spawn
from elinvar.worker import messages
from elinvar.worker.messages import Command, Report

MAX_UNREAD_BYTES = 1 << 20
"""A worker is congested while it has this much to read. A new request waits behind no more."""

# A worker that has closed its socket is on its way out, and gets this long to show its exit status.
_EXIT_SECONDS = 2
_FAULT_SIGNALS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT, signal.SIGTRAP}
_HALTED = {psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP, psutil.STATUS_ZOMBIE}


class Exit(NamedTuple):
    """How a worker ended."""

    how: str
    """The rest of a sentence that begins with "the worker"."""
    is_fault: bool
    """Whether its own work ended it. If not, it may have been ended from outside."""


class Worker(Protocol):
    """The frontend's handle on a worker."""

    @property
    def is_congested(self) -> bool: ...

    @property
    def may_be_stopped(self) -> bool:
        """Whether something outside it may be what keeps it silent."""

    async def connect(self) -> None: ...

    def send(self, command: Command) -> None: ...

    def kill(self) -> None:
        """Ends the worker at once, without waiting for it. No callback follows."""

    async def wait(self) -> None:
        """Waits until a worker that was killed has given back its memory."""


class WorkerProcess(asyncio.Protocol):
    """A `Worker` on this machine."""

    def __init__(
        self,
        on_report: Callable[[Report], None],
        on_exit: Callable[[Exit], None],
        inherited: Sequence[int] = (),
    ) -> None:
        """`inherited` has descriptors, which keep their numbers in the worker."""
        self._on_report = on_report
        self._on_exit = on_exit
        self._unframer = messages.Unframer[Report](Report)
        self._transport: asyncio.Transport | None = None
        self._explaining: asyncio.Task[None] | None = None
        self._oom_kills = system.oom_kills()
        self._process, self._socket = spawn("elinvar.worker", inherited)
        # Reaping takes as long as freeing the worker's memory does, so a thread does it.
        self._status: Future[int] = Future()
        self._status.set_running_or_notify_cancel()
        threading.Thread(target=lambda: self._status.set_result(self._process.wait()), daemon=True).start()

    @property
    def is_congested(self) -> bool:
        return self._transport is not None and self._transport.get_write_buffer_size() >= MAX_UNREAD_BYTES

    @property
    def may_be_stopped(self) -> bool:
        try:
            return psutil.Process(self._process.pid).status() in _HALTED
        except psutil.Error:
            return True

    async def connect(self) -> None:
        await asyncio.get_running_loop().create_unix_connection(lambda: self, sock=self._socket.dup())

    def send(self, command: Command) -> None:
        if self._transport and not self._transport.is_closing():
            self._transport.write(messages.frame(command))

    def kill(self) -> None:
        """Sends SIGKILL: the worker holds nothing that needs saving."""
        transport, self._transport = self._transport, None
        self._process.kill()
        self._socket.close()
        if transport:
            transport.abort()
        if self._explaining:
            self._explaining.cancel()

    async def wait(self) -> None:
        await asyncio.wrap_future(self._status)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        for report in self._unframer.feed(data):
            if self._transport:
                self._on_report(report)

    def connection_lost(self, exc: Exception | None) -> None:
        # A failed write closes the transport before it has read the worker's last reports.
        with contextlib.suppress(OSError):
            while self._transport and (data := self._socket.recv(1 << 16, socket.MSG_DONTWAIT)):
                self.data_received(data)
        if self._transport:
            self._transport = None
            self._explaining = asyncio.create_task(self._explain_exit())

    async def _explain_exit(self) -> None:
        try:
            status = await asyncio.wait_for(asyncio.wrap_future(self._status), _EXIT_SECONDS)
        except TimeoutError:
            self._on_exit(Exit("closed its connection", is_fault=False))
            return
        if status >= 0:
            self._on_exit(Exit(f"exited with status {status}", is_fault=True))
        elif -status == signal.SIGKILL and system.oom_kills() > self._oom_kills:
            self._on_exit(Exit("was killed when the machine ran out of memory", is_fault=True))
        else:
            self._on_exit(Exit(f"was killed by signal {-status}", is_fault=-status in _FAULT_SIGNALS))
