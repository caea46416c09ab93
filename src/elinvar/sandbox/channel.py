"""Pickles over a socket."""

import pickle
import socket
from typing import Any


class Channel:
    """Sends and receives objects. It reads nothing ahead, so its socket can be polled.

    Pickle works through a file in frames of 64 KiB, and each read or write releases the GIL. So a
    thread can move a large object without pausing the others.
    """

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection

    def send(self, value: object) -> None:
        pickle.dump(value, self, pickle.HIGHEST_PROTOCOL)

    def receive(self) -> Any:
        """Raises `EOFError` once the other end has closed."""
        return pickle.load(self)

    # What pickle needs of a file.

    def write(self, data: Any) -> None:
        self.socket.sendall(data)

    def readinto(self, buffer: Any) -> int:
        unfilled = memoryview(buffer)
        while unfilled:
            count = self.socket.recv_into(unfilled)
            if not count:
                raise EOFError
            unfilled = unfilled[count:]
        return len(buffer)

    def read(self, size: int) -> bytes:
        buffer = bytearray(size)
        self.readinto(buffer)
        return bytes(buffer)

    def readline(self) -> bytes:
        raise pickle.UnpicklingError("only pickle's text protocols have lines")
