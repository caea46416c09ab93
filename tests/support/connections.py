"""Plain sockets to a server, for what HTTP libraries will not do."""

import json
import socket


def connect(address):
    """A connection to the port of a URL or of a gRPC address."""
    return socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2])), timeout=60)


def open_request(server, **body):
    """Sends a completion, and reads nothing."""
    client = connect(server.url)
    text = json.dumps(body)
    client.sendall(f"POST /v1/completions HTTP/1.1\r\nContent-Length: {len(text)}\r\n\r\n{text}".encode())
    return client
