"""The program of a worker process on this machine. Its argument is a socket to the frontend."""

import os
import select
import socket
import sys
import threading

from elinvar.worker import messages
from elinvar.worker.loop import run_worker
from elinvar.worker.messages import Command, Report
from elinvar.worker.runner import LocalRunner


class _SocketChannel:
    """A `Channel` over a socket. The process ends once any thread finds the frontend gone, even mid-step."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.setblocking(True)
        self._poll = select.poll()
        self._poll.register(self._socket, select.POLLIN)
        self._unframer = messages.Unframer[Command](Command)
        self._sending = threading.Lock()

    def send(self, report: Report) -> None:
        try:
            with self._sending:
                self._socket.sendall(messages.frame(report))
        except ConnectionError:
            os._exit(0)

    def receive(self, wait: bool) -> list[Command]:
        commands: list[Command] = []
        while self._poll.poll(None if wait and not commands else 0):
            try:
                data = self._socket.recv(1 << 16)
            except ConnectionError:
                data = b""
            if not data:
                os._exit(0)
            commands += self._unframer.feed(data)
        return commands


if __name__ == "__main__":
    run_worker(_SocketChannel(int(sys.argv[1])), LocalRunner)
