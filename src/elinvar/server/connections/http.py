"""One HTTP connection: uvicorn's protocol, with bounds on what a client can make it wait for, keep and do."""

import asyncio
import time
from collections import deque
from http import HTTPStatus

import httptools
import uvicorn
from uvicorn.protocols.http.flow_control import HIGH_WATER_LIMIT, FlowControl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle
from uvicorn.server import ServerState

from elinvar.server.calls import begin_call
from elinvar.server.connections.accepting import Connection, Phase
from elinvar.server.errors import ApiError
from elinvar.server.refusals import record_refusal
from elinvar.server.server import Server

_MAX_HEADER_BYTES = 64 << 10
# Bytes are parsed so many at a time, which bounds the pipelined requests that wait in memory.
_PIECE_BYTES = 2 << 10
# Parsing gives way to the event loop's other work after this long.
_SLICE_SECONDS = 0.002
# By their first bytes.
_OTHER_PROTOCOLS = {
    b"PR": "it may be HTTP/2, which only the gRPC port takes",
    b"\x16\x03": "it is TLS; use http://, or give the server --ssl-certfile",
}


class _Flow(FlowControl):
    """Flow control that reads no more while bytes wait to be parsed."""

    is_held = False

    def resume_reading(self) -> None:
        if not self.is_held:
            super().resume_reading()


class HttpConnection(HttpToolsProtocol):
    flow: _Flow

    def __init__(
        self, server: Server, config: uvicorn.Config, state: ServerState, connection: Connection
    ) -> None:
        super().__init__(config, state, {})
        self._server = server
        self._connection = connection
        self._unparsed = bytearray()
        self._unanswered: deque[RequestResponseCycle] = deque()
        self._receiving: Phase | None = Phase.HEAD
        """The part of a request that is arriving, or None between requests."""
        self._header_bytes = 0
        """Bytes in a row that are no body's: headers, trailers, or the framing of chunks."""
        self._head_to_repeat = b""
        """The head of a request that has offered an upgrade, without the offer."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = _Flow(transport)
        self._connection.transport = transport
        self._connection.on_deadline = self._on_deadline

    def connection_lost(self, exc: Exception | None) -> None:
        self._connection.release()
        self._unparsed.clear()
        # uvicorn tells only the last of several pipelined requests.
        for cycle in self._unanswered:
            cycle.disconnected = True
            cycle.message_event.set()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._unparsed += data
        self._parse()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._receiving = Phase.HEAD

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade():
            self._head_to_repeat = self._head_without_upgrade()
            return
        super().on_headers_complete()
        self._unanswered.append(self.cycle)
        self._receiving = Phase.BODY
        self._header_bytes = 0

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        self._header_bytes = 0
        # The rest of a body that has been refused earns no time.
        if not self.cycle.response_complete:
            self._connection.note_upload(len(body))

    def on_message_complete(self) -> None:
        if self._head_to_repeat:
            return
        super().on_message_complete()
        self._receiving = None
        self._header_bytes = 0

    def on_response_complete(self) -> None:
        self._unanswered.popleft()
        super().on_response_complete()
        self._parse()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._report_phase()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._report_phase()

    def _parse(self) -> None:
        """Parses until a request must wait for the one before it, or until the slice is over."""
        deadline = time.monotonic() + _SLICE_SECONDS
        while self._unparsed and not self.pipeline and not self.transport.is_closing():
            piece = bytes(self._unparsed[:_PIECE_BYTES])
            del self._unparsed[:_PIECE_BYTES]
            self._header_bytes += len(piece)
            self._feed(piece)
            if self._header_bytes > _MAX_HEADER_BYTES and not self.transport.is_closing():
                self._refuse(ApiError(431, f"the headers are larger than {_MAX_HEADER_BYTES} bytes"))
            elif time.monotonic() > deadline:
                # Also when nothing is left, since the event loop would read on without a break.
                self._hold()
                self.loop.call_soon(self._parse)
                break
        else:
            if self._unparsed:
                self._hold()
            else:
                self._read_on()
        self._report_phase()

    def _feed(self, piece: bytes) -> None:
        self._unset_keepalive_if_required()
        try:
            self.parser.feed_data(piece)
        except httptools.HttpParserUpgrade as offer:
            self._decline_upgrade(piece[offer.args[0] :])
        except httptools.HttpParserError as error:
            cause = _OTHER_PROTOCOLS.get(piece[:2], error)
            self._refuse(ApiError(400, f"the request is not valid HTTP/1.1: {cause}"))

    def _decline_upgrade(self, rest: bytes) -> None:
        """A parser takes an offer's body for another protocol, so a new one reads the request again."""
        if self.parser.get_method() == b"CONNECT":
            self._refuse(ApiError(400, "the server is not a proxy, and does not take CONNECT"))
            return
        self._unparsed[:0] = self._head_to_repeat + rest
        self._head_to_repeat = b""
        self._header_bytes = 0
        self.parser = httptools.HttpRequestParser(self)

    def _head_without_upgrade(self) -> bytes:
        version = self.parser.get_http_version().encode()
        start = b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, version)
        fields = [b"%s:%s" % (name, value) for name, value in self.headers if name.strip() != b"upgrade"]
        return b"\r\n".join([start, *fields, b"", b""])

    def _hold(self) -> None:
        if not self.transport.is_closing():
            self.flow.is_held = True
            self.flow.pause_reading()

    def _read_on(self) -> None:
        if self.flow.is_held and not self.transport.is_closing():
            self.flow.is_held = False
            if not self._unanswered or len(self.cycle.body) <= HIGH_WATER_LIMIT:
                self.flow.resume_reading()

    def _report_phase(self) -> None:
        if self._receiving is Phase.BODY and not self.pipeline:
            self._connection.enter(Phase.BODY)
        elif self.flow.write_paused:
            self._connection.enter(Phase.UNREAD)
        elif self._unanswered:
            self._connection.enter(Phase.BUSY)
        else:
            self._connection.enter(self._receiving or Phase.KEPT_ALIVE)

    def _on_deadline(self) -> None:
        phase = self._connection.phase
        awaits_server = bool(self._unanswered) and (
            self.flow.read_paused or self.cycle.waiting_for_100_continue
        )
        if phase and (awaits_server or self.transport.get_write_buffer_size()):
            self._connection.restart(phase)
            return
        is_half_sent = self._unanswered or (self._receiving is Phase.HEAD and self._header_bytes)
        if is_half_sent:
            self._write_error(ApiError(408, "the request did not arrive in time (--client-timeout)"))
        self._connection.time_out()

    def _refuse(self, error: ApiError) -> None:
        begin_call("HTTP", self._connection.client, ())
        record_refusal(self._server.metrics, error)
        self._write_error(error)
        self.transport.close()

    def _write_error(self, error: ApiError) -> None:
        """Answers in plain text, since no route has been found, unless a reply is under way."""
        if self.transport.is_closing() or any(cycle.response_started for cycle in self._unanswered):
            return
        self.transport.write(
            f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}\r\n"
            f"content-type: text/plain; charset=utf-8\r\ncontent-length: {len(error.message)}\r\n"
            f"connection: close\r\n\r\n{error.message}".encode()
        )
