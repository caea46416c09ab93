"""Failures in a form that each protocol can put in its own words."""

import logging

from elinvar.errors import ContextLengthError, ElinvarError, RequestError, UnavailableError
from elinvar.request.events import GRAMMAR_FAILED, NOTHING_ALLOWED, Event

_log = logging.getLogger(__name__)

CANCELLED = 499
"""The status of a request whose client has gone, as nginx logs it."""


class ApiError(ElinvarError):
    def __init__(self, status: int, message: str, field: str | None = None) -> None:
        super().__init__(status, message, field)
        self.status = status
        """The HTTP status that fits best."""
        self.message = message
        self.field = field

    def __str__(self) -> str:
        return self.message


class ContextFull(ApiError):
    """A prompt that is too long, which each protocol reports in the words that its clients act on."""

    def __init__(self, cause: ContextLengthError) -> None:
        super().__init__(400, str(cause), cause.field)
        self.args = (cause,)
        self.prompt_tokens = cause.prompt_tokens
        self.limit = cause.limit


def as_api_error(error: Exception) -> ApiError:
    """Gives any error its status. An unexpected one is logged, and its message kept from the client."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ContextLengthError):
        return ContextFull(error)
    if isinstance(error, RequestError):
        return ApiError(400, str(error), error.field)
    if isinstance(error, UnavailableError):
        return ApiError(503, str(error))
    _log.error("A request failed unexpectedly", exc_info=error)
    return ApiError(500, "the server failed unexpectedly; its log has the cause")


def failure_in(event: Event) -> ApiError | None:
    if event.finish_reason == "cancelled":
        return ApiError(CANCELLED, "the request was cancelled")
    if event.finish_reason != "error":
        return None
    cause = str(event.stop_reason)
    if cause.startswith((GRAMMAR_FAILED, NOTHING_ALLOWED)):
        return ApiError(400, cause)
    return ApiError(500, f"generation failed: {cause}")
