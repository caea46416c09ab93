"""Accepts the connections of every port, and bounds their number and how long they may keep silent."""

import asyncio
import enum
import logging
import resource
import socket
import ssl
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from elinvar import system

_log = logging.getLogger(__name__)

MIN_BYTES_PER_SECOND = 100
"""An upload that is slower than this runs out of time."""
UNREAD_TIMEOUTS = 4
"""A client may leave its reply unread for this many times --client-timeout."""
KEEP_ALIVE_SECONDS = 120
"""Longer than clients keep idle HTTP connections, so none is closed as a request is sent on it."""

_BACKLOG = 4096
_ACCEPTS_PER_TURN = 16
_RETRY_SECONDS = 0.05
# For workers, sandboxes and files.
_RESERVED_DESCRIPTORS = 256
# A connection gets this long to speak before it may be closed to make room.
_GRACE_SECONDS = 0.25
_MANY_SILENT = 512
_SECONDS_BETWEEN_WARNINGS = 10


class Phase(enum.Enum):
    """What a connection waits for. Each value describes it in the log."""

    HEAD = "had not sent a request"
    BODY = "had not finished a body"
    KEPT_ALIVE = "were idle"
    CHANNEL = "had no gRPC call"
    UNREAD = "were not reading"
    BUSY = "were being answered"


@dataclass(frozen=True)
class Listener:
    """A port, and how its connections are served."""

    socket: socket.socket
    make_protocol: Callable[["Connection"], asyncio.Protocol]
    tls: ssl.SSLContext | None = None
    descriptors: int = 1
    """For each connection."""
    share: float = 1.0
    """It accepts connections while less than this share of the room is taken."""


class Connection:
    """One client's connection. Its protocol sets `transport`, reports each phase, and calls `release`."""

    def __init__(self, owner: "Connections", client: str, descriptors: int) -> None:
        self.client = client
        self.descriptors = descriptors
        self.transport: asyncio.Transport | None = None
        self.opening: asyncio.Task[object] | None = None
        """Makes its transport, which for TLS includes the handshake."""
        self.on_deadline: Callable[[], None] = self.time_out
        self.phase: Phase | None = None
        """None once it is closed."""
        self.since = 0.0
        """When it entered its phase, or last kept up with its upload."""
        self._owner = owner
        self._deadline = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._unread_timer: asyncio.TimerHandle | None = None

    def enter(self, phase: Phase) -> None:
        if self.phase not in (phase, None):
            self.restart(phase)

    def restart(self, phase: Phase) -> None:
        """Enters a phase with all of that phase's time."""
        self._move(phase)
        self._stop_timer()
        if seconds := self._owner.seconds.get(phase):
            self._deadline = self.since + seconds
            self._timer = asyncio.get_running_loop().call_later(seconds, self._check_deadline)

    def note_upload(self, num_bytes: int) -> None:
        """Gives a body more time for the bytes that have arrived, up to one timeout from now."""
        if self.phase is Phase.BODY:
            self._deadline += num_bytes / MIN_BYTES_PER_SECOND
            latest = time.monotonic() + self._owner.timeout
            if self._deadline >= latest:
                self._deadline = latest
                self._move(Phase.BODY)

    def watch_unread(self, unsent_before: int = 0, timeouts: int = 0) -> None:
        """Aborts once the unsent bytes have not moved for `UNREAD_TIMEOUTS`, where the kernel does not."""
        unsent = self.transport.get_write_buffer_size() if self.transport else 0
        timeouts = timeouts + 1 if unsent and unsent == unsent_before else 0
        if timeouts == UNREAD_TIMEOUTS:
            self.abort()
        else:
            loop = asyncio.get_running_loop()
            self._unread_timer = loop.call_later(self._owner.timeout, self.watch_unread, unsent, timeouts)

    def time_out(self) -> None:
        if self.phase in (Phase.HEAD, Phase.BODY):
            self._owner.warn(f"Closed connections that {self.phase.value} in time (--client-timeout)")
        self.abort()

    def abort(self) -> None:
        self.release()
        if self.transport:
            self.transport.abort()
        elif self.opening:
            self.opening.cancel()

    def release(self) -> None:
        """Gives up its room."""
        if self.phase:
            self._stop_timer()
            if self._unread_timer:
                self._unread_timer.cancel()
            del self._owner.by_phase[self.phase][self]
            self._owner.descriptors -= self.descriptors
            self.phase = None
            # This breaks a cycle with the protocol, which would keep its buffers until a collection.
            self.on_deadline = lambda: None

    def _move(self, phase: Phase) -> None:
        if self.phase:
            del self._owner.by_phase[self.phase][self]
        self._owner.by_phase[phase][self] = None
        self.phase = phase
        self.since = time.monotonic()

    def _check_deadline(self) -> None:
        if (left := self._deadline - time.monotonic()) > 0:
            self._timer = asyncio.get_running_loop().call_later(left, self._check_deadline)
        else:
            self.on_deadline()

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None


class Connections:
    """All open connections. When there is no room, one that the server is waiting for makes way."""

    def __init__(self, wanted_descriptors: int, timeout: float) -> None:
        self.timeout = timeout
        self.seconds = {Phase.HEAD: timeout, Phase.BODY: timeout, Phase.KEPT_ALIVE: KEEP_ALIVE_SECONDS}
        self.by_phase: dict[Phase, OrderedDict[Connection, None]] = {phase: OrderedDict() for phase in Phase}
        """In the order of their `since`."""
        self.descriptors = 0
        self._max_descriptors = _claim_descriptors(wanted_descriptors)
        self._loop = asyncio.get_running_loop()
        self._listeners: list[Listener] = []
        self._warnings: Counter[str] = Counter()
        """How often each recent warning has been held back."""

    def __iter__(self) -> Iterator[Connection]:
        return iter([connection for group in self.by_phase.values() for connection in group])

    def listen(self, listener: Listener) -> None:
        listener.socket.listen(_BACKLOG)
        listener.socket.setblocking(False)
        self._listeners.append(listener)
        self._watch(listener)

    def stop_listening(self) -> None:
        while self._listeners:
            listening = self._listeners.pop().socket
            self._loop.remove_reader(listening)
            listening.close()

    def warn(self, text: str) -> None:
        """Logs a warning at once, and from then on only its count, once in a while."""
        if text in self._warnings:
            self._warnings[text] += 1
        else:
            self._log_warning(text, 1)

    def _log_warning(self, text: str, count: int) -> None:
        if count:
            _log.warning("%s", text, extra={"fields": {"count": count}})
            self._warnings[text] = 0
            self._loop.call_later(
                _SECONDS_BETWEEN_WARNINGS, lambda: self._log_warning(text, self._warnings.pop(text))
            )

    def _watch(self, listener: Listener) -> None:
        if listener in self._listeners:
            self._loop.add_reader(listener.socket, self._accept, listener)

    def _accept(self, listener: Listener) -> None:
        for _ in range(_ACCEPTS_PER_TURN):
            if not self._make_room(listener.share * self._max_descriptors):
                self._pause(listener)
                return
            try:
                accepted, address = listener.socket.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError as error:
                self.warn(f"A connection could not be accepted: {error.strerror}")
                self._evict()
                self._pause(listener)
                return
            # macOS gives no address for a client that has already gone.
            self._open(listener, accepted, address[0] if address else "")

    def _pause(self, listener: Listener) -> None:
        """Leaves new connections in the kernel's backlog for a moment."""
        self._loop.remove_reader(listener.socket)
        self._loop.call_later(_RETRY_SECONDS, self._watch, listener)

    def _make_room(self, max_descriptors: float) -> bool:
        while self.descriptors > max_descriptors:
            if not self._evict():
                self.warn("New connections wait, since there is no room (ulimit -n, --max-queued-requests)")
                return False
        return True

    def _evict(self) -> bool:
        """Closes the oldest connection of the commonest kind that waits for its client, after its grace."""
        phase = max(
            (phase for phase in Phase if phase is not Phase.BUSY), key=lambda each: len(self.by_phase[each])
        )
        oldest = next(iter(self.by_phase[phase]), None)
        if not oldest or time.monotonic() - oldest.since < _GRACE_SECONDS:
            return False
        self.warn(f"Closed connections that {phase.value}, to make room for new ones")
        oldest.abort()
        return True

    def _open(self, listener: Listener, accepted: socket.socket, client: str) -> None:
        connection = Connection(self, client, listener.descriptors)
        self.descriptors += connection.descriptors
        connection.restart(Phase.HEAD)
        if len(self.by_phase[Phase.HEAD]) == _MANY_SILENT:
            self.warn(f"{_MANY_SILENT} connections or more are silent, or have sent half a request")

        async def open_transport() -> None:
            accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if not system.drop_when_unread(accepted, UNREAD_TIMEOUTS * self.timeout):
                connection.watch_unread()
            await self._loop.connect_accepted_socket(
                lambda: listener.make_protocol(connection), accepted, ssl=listener.tls
            )

        def on_opened(task: asyncio.Task[object]) -> None:
            connection.opening = None
            if task.cancelled() or task.exception():
                connection.release()
                accepted.close()

        connection.opening = asyncio.create_task(open_transport())
        connection.opening.add_done_callback(on_opened)


def _claim_descriptors(wanted: int) -> int:
    """Raises the process's soft limit as far as needed and allowed. Returns how many connections may have."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = max(soft, min(hard, system.MAX_DESCRIPTORS, wanted + _RESERVED_DESCRIPTORS))
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
    return min(wanted, max(limit // 2, limit - _RESERVED_DESCRIPTORS))
