"""The forms of Ollama's replies: errors, streams of JSON lines, times and durations."""

import time
from datetime import UTC, datetime

from starlette.responses import Response

from elinvar.server.errors import ApiError, ContextFull
from elinvar.server.http import EventStream, json_response
from elinvar.server.serializing import Json, Pieces, json_pieces

JSON_LINES = "application/x-ndjson"

# JSON may hold these as they are, but Ollama's Python client takes each for the end of a line.
_LINE_BREAKS = {character.encode(): b"\\u%04x" % ord(character) for character in "\x85\u2028\u2029"}


class LineStream(EventStream):
    """A stream with one JSON object on each line."""

    MEDIA_TYPE = JSON_LINES
    EVENT_END = b"\n"


def json_line(content: object) -> Pieces:
    for piece in json_pieces(content):
        for raw, escaped in _LINE_BREAKS.items():
            piece = piece.replace(raw, escaped)
        yield piece
    yield b"\n"


def error_json(error: ApiError) -> Json:
    if isinstance(error, ContextFull):
        # Clients look for these words, and then shorten their input.
        return {"error": f"the input length exceeds the context length: {error.message}"}
    return {"error": error.message}


def render_error(error: ApiError) -> Response:
    return json_response(error_json(error), error.status)


def timestamp(seconds: float | None = None) -> str:
    """A Unix time, by default the present, in RFC 3339."""
    moment = datetime.fromtimestamp(time.time() if seconds is None else seconds, UTC)
    return moment.strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def nanoseconds(seconds: float) -> int:
    """A duration. It is never 0, since clients divide by it."""
    return max(1, round(seconds * 1e9))
