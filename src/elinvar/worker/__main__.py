"""The program of a worker process on this machine. Its argument is a socket to the frontend."""

import os
import select
import socket
import sys
import threading
import time

from elinvar.worker import messages
from elinvar.worker.loop import run_worker
from elinvar.worker.messages import Received, Report

# The longest that a busy worker reads between two steps.
_READING_SECONDS = 0.02
# It waits so long for more of a large command, which would otherwise get one socket buffer a step.
_PATIENCE_MILLISECONDS = 2


class _SocketChannel:
    """A `Channel` over a socket. The process ends once any thread finds the frontend gone, even mid-step."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.setblocking(True)
        self._poll = select.poll()
        self._poll.register(self._socket, select.POLLIN)
        self._unframer = messages.Unframer[Received](Received)
        self._sending = threading.Lock()

    def send(self, report: Report) -> None:
        try:
            with self._sending:
                self._socket.sendall(messages.frame(report))
        except ConnectionError:
            os._exit(0)

    def receive(self, wait: bool) -> list[Received]:
        commands: list[Received] = []
        while wait and not commands:
            commands += self._read()
        deadline = time.monotonic() + _READING_SECONDS
        while time.monotonic() < deadline and self._has_more():
            commands += self._read()
        return commands

    def _has_more(self) -> bool:
        return bool(self._poll.poll(_PATIENCE_MILLISECONDS if self._unframer.is_within_frame else 0))

    def _read(self) -> list[Received]:
        try:
            data = self._socket.recv(1 << 16)
        except ConnectionError:
            data = b""
        if not data:
            os._exit(0)
        return self._unframer.feed(data)


if __name__ == "__main__":
    run_worker(_SocketChannel(int(sys.argv[1])))
