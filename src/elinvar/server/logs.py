"""Log lines on standard error. Every value is written as JSON, so no text can forge a line."""

import json
import logging
import logging.handlers
import queue
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime

_BACKLOG = 10_000


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        fields = dict(getattr(record, "fields", {}))
        if record.exc_info:
            fields["exception"] = self.formatException(record.exc_info)
        if self._as_json:
            return json.dumps(
                {"time": time, "level": record.levelname, "message": record.getMessage()} | fields
            )
        message = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in record.getMessage())
        pairs = (
            f"{name}={json.dumps(_unwrapped(value), separators=(',', ':'))}" for name, value in fields.items()
        )
        return " ".join([time, record.levelname, message, *pairs])


class _DroppingHandler(logging.handlers.QueueHandler):
    """Drops lines once the queue is full, so that a log that nobody reads blocks no stream."""

    def enqueue(self, record: logging.LogRecord) -> None:
        with suppress(queue.Full):
            super().enqueue(record)


@contextmanager
def server_logging(as_json: bool) -> Iterator[None]:
    """Sends all logging through a queue to a thread that writes it."""
    lines: queue.Queue[logging.LogRecord] = queue.Queue(_BACKLOG)
    handler = _DroppingHandler(lines)
    handler.setFormatter(_Formatter(as_json))
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("elinvar").setLevel(logging.INFO)
    writer = logging.handlers.QueueListener(lines, logging.StreamHandler())
    writer.start()
    try:
        yield
    finally:
        with suppress(queue.Full):
            writer.stop()


def _unwrapped(value: object) -> object:
    """A list of one as its only element."""
    return value[0] if isinstance(value, list) and len(value) == 1 else value
