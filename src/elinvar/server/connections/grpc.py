"""One gRPC connection, which is relayed to the gRPC server's private socket.

gRPC for Python cannot list its connections, close one to make room, or bound the memory of messages
that are still arriving. The relay sees each connection's bytes, and so can do all three.
"""

import asyncio
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast
from weakref import WeakValueDictionary

import grpc

from elinvar import system
from elinvar.server.connections.accepting import MIN_BYTES_PER_SECOND, Connection, Phase
from elinvar.server.errors import CANCELLED, ApiError
from elinvar.server.server import Server

DESCRIPTORS = 3
"""Of a connection: the client's socket, and both ends of the private one."""

# Messages that are still arriving may together be as large as this many of the largest, or as the floor.
_ARRIVING_MESSAGES = 3
_ARRIVING_FLOOR_BYTES = 96 << 20
# More than HTTP/2 adds to a message, in headers and frames.
_OVERHEAD_BYTES = 1 << 10

_by_peer: "WeakValueDictionary[str, RpcConnection]" = WeakValueDictionary()
"""Each connection by the name that gRPC knows it by."""


class Relay:
    """What a server's gRPC connections share."""

    def __init__(self, server: Server) -> None:
        self.address = system.private_address()
        """Of the private socket."""
        self.port = 0
        """What the gRPC server returns for the address."""
        self.timeout = server.options.client_timeout
        self.max_message_bytes = server.limits.max_body_bytes
        self._max_arriving_bytes = max(_ARRIVING_FLOOR_BYTES, _ARRIVING_MESSAGES * self.max_message_bytes)
        self._arriving_bytes = 0
        self._arriving: dict[RpcConnection, int] = {}

    def arriving_bytes(self, connection: "RpcConnection") -> int:
        return self._arriving.get(connection, 0)

    def set_arriving_bytes(self, connection: "RpcConnection", num_bytes: int) -> None:
        """If there are then too many, the connection with the most loses its unfinished messages."""
        self._arriving_bytes += num_bytes - self._arriving.pop(connection, 0)
        if num_bytes:
            self._arriving[connection] = num_bytes
        if self._arriving_bytes > self._max_arriving_bytes:
            largest = max(self._arriving, key=self.arriving_bytes)
            self._arriving_bytes -= self._arriving.pop(largest)
            largest.refuse_arriving()


class _Pipe(asyncio.Protocol):
    """One side of the relay. What it receives goes to the other, no faster than that takes it."""

    transport: asyncio.Transport
    other: asyncio.Transport | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if self.other and not self.other.is_closing():
            self.other.write(data)

    def pause_writing(self) -> None:
        if self.other and not self.other.is_closing():
            self.other.pause_reading()

    def resume_writing(self) -> None:
        if self.other and not self.other.is_closing():
            self.other.resume_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        if self.other:
            self.other.close()


class RpcConnection(_Pipe):
    """The client's side of the relay. Calls read their messages through it."""

    def __init__(self, relay: Relay, connection: Connection) -> None:
        self.client = connection.client
        self._relay = relay
        self._connection = connection
        self._joining: asyncio.Task[None] | None = None
        self._received_bytes = 0
        self._num_calls = 0
        self._reads: dict[asyncio.Timeout, asyncio.TimerHandle | None] = {}
        """The reads that wait for a message. That of a call's only message has a timer."""
        self._refused: set[asyncio.Timeout] = set()

    @staticmethod
    def of(peer: str) -> "RpcConnection":
        if connection := _by_peer.get(peer):
            return connection
        raise ApiError(CANCELLED, "the client has gone")

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._connection.transport = self.transport

    def data_received(self, data: bytes) -> None:
        if not self.other:
            self.transport.pause_reading()
            self._joining = asyncio.create_task(self._join(data))
            return
        super().data_received(data)
        self._received_bytes += len(data)
        self._count_arriving(len(data))

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._connection.release()

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Surrounds a call from its first message on. The connection is not closed meanwhile."""
        self._num_calls += 1
        self._connection.enter(Phase.BUSY)
        try:
            yield
        finally:
            self._num_calls -= 1
            if not self._num_calls:
                self._connection.enter(Phase.CHANNEL)

    async def read(self, context: "grpc.aio.ServicerContext[Any, Any]", is_only: bool) -> bytes | None:
        """A call's next message, or None at its end. An only message has a deadline; a stream may idle."""
        if not self._num_calls:
            self._connection.enter(Phase.CHANNEL)
        limit = asyncio.timeout(None)
        message = None
        try:
            async with limit:
                self._reads[limit] = self._start_timer(limit) if is_only else None
                received = await context.read()
                message = received if isinstance(received, bytes) else None
                return message
        except TimeoutError:
            if limit in self._refused:
                raise ApiError(429, "too many large messages are arriving; try again shortly") from None
            raise ApiError(408, "the call's message did not arrive in time (--client-timeout)") from None
        finally:
            self._forget(limit)
            self._refused.discard(limit)
            self._count_arriving(0 if message is None else -len(message) - _OVERHEAD_BYTES)

    def refuse_arriving(self) -> None:
        """Fails the reads that wait. Those of streams, which may just be idle, are the last resort."""
        for limit in [limit for limit, timer in self._reads.items() if timer] or list(self._reads):
            self._forget(limit)
            if not limit.expired():
                self._refused.add(limit)
                limit.reschedule(0)

    def _count_arriving(self, change: int) -> None:
        """Estimates the bytes of unfinished messages, as those received less those of whole messages."""
        most = len(self._reads) * self._relay.max_message_bytes
        self._relay.set_arriving_bytes(self, max(0, min(self._relay.arriving_bytes(self) + change, most)))

    def _start_timer(self, limit: asyncio.Timeout) -> asyncio.TimerHandle:
        loop = asyncio.get_running_loop()
        return loop.call_later(self._relay.timeout, self._check_progress, limit, self._received_bytes)

    def _check_progress(self, limit: asyncio.Timeout, received_before: int) -> None:
        """Ends a read, unless a message on this connection has grown enough since the last check."""
        grown = min(self._received_bytes - received_before, self._relay.arriving_bytes(self))
        if grown >= MIN_BYTES_PER_SECOND * self._relay.timeout:
            self._reads[limit] = self._start_timer(limit)
        else:
            limit.reschedule(0)

    def _forget(self, limit: asyncio.Timeout) -> None:
        if timer := self._reads.pop(limit, None):
            timer.cancel()

    async def _join(self, data: bytes) -> None:
        """Connects to the gRPC server, once the client has said something."""
        loop = asyncio.get_running_loop()
        pipe = _Pipe()
        pipe.other = self.transport
        try:
            private, target, peer = system.private_client(self._relay.address, self._relay.port)
            _by_peer[peer] = self
            with private:
                private.setblocking(False)
                await loop.sock_connect(private, target)
                private.getpeername()  # Raises if a full backlog has left it unconnected.
                joined = socket.socket(fileno=private.detach())
            await loop.connect_accepted_socket(lambda: pipe, joined)
        except OSError:
            self._connection.abort()
            return
        self.other = pipe.transport
        if self.transport.is_closing():
            self.other.close()
        else:
            self.transport.resume_reading()
            self.data_received(data)
