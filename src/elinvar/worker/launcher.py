"""The frontend's end of a worker process."""

import asyncio
import os
import socket
import subprocess
import sys
from collections.abc import Callable
from typing import Protocol, cast

from elinvar.worker import messages
from elinvar.worker.messages import Command, Report


class Worker(Protocol):
    """The frontend's handle on a worker."""

    async def connect(self) -> None: ...

    def send(self, command: Command) -> None: ...

    def kill(self) -> None:
        """Ends the worker at once. No callback follows."""


class WorkerProcess(asyncio.Protocol):
    """A `Worker` on this machine."""

    def __init__(self, on_report: Callable[[Report], None], on_exit: Callable[[str], None]) -> None:
        self._on_report = on_report
        self._on_exit = on_exit
        self._unframer = messages.Unframer[Report](Report)
        self._transport: asyncio.Transport | None = None
        self._socket, theirs = socket.socketpair()
        with theirs:
            # Its own session keeps a terminal's Ctrl-C for the frontend, which decides when it ends.
            # -P keeps files in the working directory from standing in for modules.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "elinvar.worker", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                start_new_session=True,
                env=os.environ
                | {"OPENBLAS_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            )

    async def connect(self) -> None:
        await asyncio.get_running_loop().create_unix_connection(lambda: self, sock=self._socket)

    def send(self, command: Command) -> None:
        if self._transport and not self._transport.is_closing():
            self._transport.write(messages.frame(command))

    def kill(self) -> None:
        """Sends SIGKILL: the worker holds nothing that needs saving."""
        transport, self._transport = self._transport, None
        self._process.kill()
        self._process.wait()
        if transport:
            transport.abort()
        else:
            self._socket.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        for report in self._unframer.feed(data):
            if self._transport:
                self._on_report(report)

    def connection_lost(self, exc: Exception | None) -> None:
        if self._transport:
            self.kill()
            code = self._process.returncode
            self._on_exit(f"was killed by signal {-code}" if code < 0 else f"exited with status {code}")
