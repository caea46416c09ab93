"""The owner's end of a fork server."""

import os
import pickle
import signal
import socket
import subprocess
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from elinvar.errors import UnavailableError
from elinvar.sandbox.channel import Channel
from elinvar.sandbox.process import SandboxProcess
from elinvar.sandbox.spawn import spawn


class Sandbox:
    """A fork server: a clean process that builds state once, and forks processes that share it.

    So replacing a process that has crashed takes milliseconds. The server starts at the first call,
    starts again if it is lost, and ends with its owner. Any thread may call; all calls but `close` block.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._server: _Server | None = None
        self._load_call: bytes | None = None
        self._is_closed = False

    def load(self, function: Callable[..., Any], *arguments: Any) -> None:
        """Runs a call in the fork server. Its result is the state of processes forked from then on."""
        call = pickle.dumps((function, arguments), pickle.HIGHEST_PROTOCOL)
        with self._lock:
            self._load_call = None
            self._ask(lambda server: server.load(call))
            self._load_call = call

    def fork(self, memory_bytes: int) -> SandboxProcess:
        """A new process, which may allocate this much beyond the state."""
        with self._lock:
            process: SandboxProcess = self._ask(lambda server: server.fork(memory_bytes))
            return process

    def close(self) -> None:
        """Ends the fork server and its processes. Calls that are under way raise."""
        self._is_closed = True
        if server := self._server:
            server.end()

    def _ask(self, question: Callable[["_Server"], Any]) -> Any:
        """Asks the fork server. One that turns out to be lost is replaced, once."""
        cause: object = "it has been closed"
        for _ in range(2):
            try:
                if not self._is_closed:
                    return question(self._running_server())
            except (EOFError, OSError) as error:
                cause = str(error) or "its process ended"
                if self._server:
                    self._server.end()
                self._server = None
        raise UnavailableError(f"the sandbox cannot start a process: {cause}")

    def _running_server(self) -> "_Server":
        if not self._server:
            self._server = _Server()
            if self._is_closed:  # Another thread closed the sandbox meanwhile.
                raise EOFError
            if self._load_call:
                self._server.load(self._load_call)
        return self._server


class _Server:
    def __init__(self) -> None:
        # Threads do not survive a fork, so no library may start any.
        # Rust that runs out of memory hangs in making a backtrace, where it should abort.
        process, control = spawn(
            "elinvar.sandbox", TOKENIZERS_PARALLELISM="false", RAYON_NUM_THREADS="1", RUST_BACKTRACE="0"
        )
        self._control = Channel(control)
        self.end = weakref.finalize(self, _end, process, control, os.getpid())

    def load(self, call: bytes) -> None:
        self._control.send(("load", call))
        _, error = self._control.receive()
        if error:
            raise error

    def fork(self, memory_bytes: int) -> SandboxProcess:
        self._control.send(("fork", memory_bytes))
        _, descriptors, _, _ = socket.recv_fds(self._control.socket, 1, 2)
        sockets = [socket.socket(fileno=descriptor) for descriptor in descriptors]
        if len(sockets) < 2:
            raise EOFError
        for each in sockets:
            each.set_inheritable(False)
        self._control.send("received")
        return SandboxProcess(*sockets)


def _end(process: "subprocess.Popen[bytes]", control: socket.socket, owner: int) -> None:
    if os.getpid() == owner:  # A fork of the owner leaves the owner's sandbox alone.
        # macOS refuses to signal a group that has only zombies.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    control.close()
