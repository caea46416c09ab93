"""The fork server. Its argument is a socket to its owner, and it ends when that closes."""

import gc
import os
import pickle
import selectors
import signal
import socket
import sys
from contextlib import suppress
from typing import Any

from elinvar import system
from elinvar.sandbox.calls import OUT_OF_MEMORY, outcome, serve_calls
from elinvar.sandbox.channel import Channel
from elinvar.sandbox.memory_watch import MemoryWatch
from elinvar.sandbox.subject import Subject


class _ForkServer:
    """Holds the state, and forks processes that share it. It never sees a user's input."""

    def __init__(self, control: socket.socket) -> None:
        self._control = Channel(control)
        self._state: Any = None
        self._memory_watch = MemoryWatch()
        self._selector = selectors.DefaultSelector()
        """The control socket, and each child's lifeline with its process id and its subject."""
        self._selector.register(control, selectors.EVENT_READ)

    def run(self) -> None:
        while True:
            self._memory_watch.check()
            for key, _ in self._selector.select(self._memory_watch.timeout):
                assert isinstance(key.fileobj, socket.socket)
                if key.data:
                    self._reap(key.fileobj, *key.data)
                else:
                    self._obey(self._control.receive())

    def _obey(self, command: tuple[str, Any]) -> None:
        match command:
            case "load", bytes(call):
                self._control.send(outcome(self._load, call))
            case "fork", int(memory_bytes):
                self._fork(memory_bytes)

    def _load(self, call: bytes) -> None:
        function, arguments = pickle.loads(call)
        self._state = function(*arguments)
        # A child's collections would otherwise copy every page that holds an object.
        gc.freeze()

    def _fork(self, memory_bytes: int) -> None:
        calls, their_calls = system.socket_pair()
        lifeline, their_lifeline = socket.socketpair()
        subject = Subject()
        with calls, their_calls, their_lifeline:
            pid = os.fork()
            if not pid:
                inherited = [key.fd for key in self._selector.get_map().values()]
                inherited += [each.fileno() for each in (lifeline, their_calls, their_lifeline)]
                for descriptor in inherited:
                    os.close(descriptor)
                Subject.of_this_process = subject
                serve_calls(Channel(calls), self._state, memory_bytes)
            self._selector.register(lifeline, selectors.EVENT_READ, (pid, subject))
            if not system.CAN_LIMIT_MEMORY:
                self._memory_watch.add(pid, memory_bytes)
            socket.send_fds(self._control.socket, [b"."], [their_calls.fileno(), their_lifeline.fileno()])
            # Waits for the receipt, since macOS may shut down a socket that is closed while in transit.
            self._control.receive()

    def _reap(self, lifeline: socket.socket, pid: int, subject: Subject) -> None:
        """Ends a child whose owner has let go of its lifeline, and says how it ended."""
        os.kill(pid, signal.SIGKILL)
        _, status = os.waitpid(pid, 0)
        self._selector.unregister(lifeline)
        exit_code = OUT_OF_MEMORY if self._memory_watch.remove(pid) else os.waitstatus_to_exitcode(status)
        with lifeline, suppress(OSError):
            Channel(lifeline).send((exit_code, subject.read()))


if __name__ == "__main__":
    try:
        with suppress(EOFError, ConnectionError):
            _ForkServer(socket.socket(fileno=int(sys.argv[1]))).run()
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)
    finally:
        os.killpg(os.getpid(), signal.SIGKILL)
