"""The owner's end of a sandbox process."""

import pickle
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal, TypeAlias

from elinvar.errors import ElinvarError
from elinvar.sandbox.calls import LET_GO, OUT_OF_MEMORY, OUT_OF_STACK
from elinvar.sandbox.channel import Channel

Cause: TypeAlias = Literal["time", "memory", "crash", "lost"]

_PROBLEMS: dict[Cause, str] = {
    "time": "took too long",
    "memory": "needed too much memory",
    "crash": "crashed the library that read it; it may be too deeply nested, or too large",
    "lost": "was lost with a process that was ended from outside",
}
# By exit code. Rust aborts when an allocation fails.
_CAUSES: dict[int, Cause] = {
    -signal.SIGPROF: "time",
    -signal.SIGABRT: "memory",
    OUT_OF_MEMORY: "memory",
    OUT_OF_STACK: "crash",
    **dict.fromkeys([LET_GO, -signal.SIGKILL, -signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP], "lost"),
}
# A process that is silent for this many times its CPU limit, and for a minute, has been stopped.
_PATIENCE = 20
_LEAST_PATIENCE_SECONDS = 60
_REAP_SECONDS = 10


class SandboxError(ElinvarError):
    """A call ended its process. The message is a predicate, such as "took too long"."""

    def __init__(self, cause: Cause, subject: str = "") -> None:
        super().__init__(cause, subject)
        self.cause = cause
        self.subject = subject
        """What the process had said that it was working on."""

    def __str__(self) -> str:
        return _PROBLEMS[self.cause]


class SandboxLostError(SandboxError):
    """The process was ended from outside, so the call is not to blame, and may be tried again."""


class SandboxProcess:
    """A process that runs calls in order. Each gets the sandbox's state first, and may change it."""

    def __init__(self, calls: socket.socket, lifeline: socket.socket) -> None:
        self.is_alive = True
        """False once it has been killed, or has been found dead."""
        self._channel = Channel(calls)
        self._lifeline = lifeline
        """The fork server kills the process when this closes, and answers with its exit code and subject."""

    def call(self, function: Callable[..., Any], *arguments: Any, seconds: float) -> Any:
        self.send(function, *arguments, seconds=seconds)
        return self.receive()

    def send(self, function: Callable[..., Any], *arguments: Any, seconds: float) -> None:
        """Starts a call, which may use `seconds` of CPU time. Any failure shows in `receive`."""
        self._channel.socket.settimeout(max(_PATIENCE * seconds, _LEAST_PATIENCE_SECONDS))
        try:
            self._channel.send((function, arguments, seconds))
        except OSError:
            self.kill()

    def receive(self) -> Any:
        """Waits for the oldest call's result. It raises the call's `ElinvarError`, or `SandboxError`."""
        try:
            result, error = self._channel.receive()
        except (EOFError, OSError, pickle.UnpicklingError):
            raise self._ending() from None
        if error:
            raise error
        return result

    def fileno(self) -> int:
        """Is readable when a result has begun to arrive, or the process has ended."""
        return self._channel.socket.fileno()

    def kill(self) -> None:
        """Ends the process without waiting. Any thread may call it, also while another is in a call."""
        self.is_alive = False
        with suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_WR)
        with suppress(OSError):
            self._channel.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Ends the process without waiting. No thread may be in a call."""
        self._lifeline.close()
        self._channel.socket.close()

    def _ending(self) -> SandboxError:
        self.kill()
        try:
            self._lifeline.settimeout(_REAP_SECONDS)
            exit_code, subject = Channel(self._lifeline).receive()
        except (EOFError, OSError):
            return SandboxLostError("lost")
        cause = _CAUSES.get(exit_code, "crash")
        return SandboxLostError(cause) if cause == "lost" else SandboxError(cause, subject)
