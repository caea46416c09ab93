"""The worker process: it runs steps while there is work, and sleeps on its socket otherwise."""

import gc
import logging
import select
import socket
import sys
from collections.abc import Callable
from pathlib import Path

from elinvar.checkpoint.folder import ModelFolder
from elinvar.engine import messages
from elinvar.engine.build import build_engine
from elinvar.engine.core import Engine, Events
from elinvar.engine.messages import Command, Report
from elinvar.errors import SetupError


class _Channel:
    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.setblocking(True)
        self._poll = select.poll()
        self._poll.register(self._socket, select.POLLIN)
        self._unframer = messages.Unframer[Command](Command)

    def send(self, report: Report) -> None:
        self._socket.sendall(messages.frame(report))

    def receive(self, wait: bool) -> list[Command]:
        """Raises ConnectionError once the front is gone."""
        commands: list[Command] = []
        while self._poll.poll(None if wait and not commands else 0):
            if not (data := self._socket.recv(1 << 16)):
                raise ConnectionResetError
            commands += self._unframer.feed(data)
        return commands


class _ForwardWarnings(logging.Handler):
    def __init__(self, send: Callable[[Report], None]) -> None:
        super().__init__(logging.WARNING)
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        self._send(messages.Warned(record.getMessage()))


def _serve(channel: _Channel, engine: Engine) -> None:
    while True:
        events: Events = []
        for command in channel.receive(wait=not engine.busy):
            if isinstance(command, messages.Submit):
                for request_id, request in command.requests:
                    engine.add(request_id, request)
            elif isinstance(command, messages.Cancel):
                for request_id in command.request_ids:
                    events += engine.cancel(request_id)
        if engine.busy:
            events += engine.step()
        channel.send(messages.Stepped(events, engine.stats))


def main() -> None:
    channel = _Channel(int(sys.argv[1]))
    logging.getLogger("elinvar").addHandler(_ForwardWarnings(channel.send))
    try:
        (load,) = channel.receive(wait=True)
        assert isinstance(load, messages.Load)
        try:
            folder = ModelFolder(Path(load.folder))
            engine = build_engine(folder, load.options, lambda done: channel.send(messages.Loading(done)))
        except SetupError as error:
            return channel.send(messages.Refused(str(error)))
        # A full collection would otherwise walk every imported module between two tokens.
        gc.freeze()
        channel.send(messages.Ready(engine.info))
        _serve(channel, engine)
    except ConnectionError:
        return None


if __name__ == "__main__":
    main()
