"""Failures in a form that each protocol can put in its own words."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from elinvar.errors import RequestError, UnavailableError
from elinvar.request.events import Event

_log = logging.getLogger(__name__)

CANCELLED = 499
"""The status of a request whose client has gone, as nginx logs it."""


class ApiError(Exception):
    def __init__(self, status: int, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        """The HTTP status that fits best."""
        self.message = message
        self.field = field


def as_api_error(error: Exception) -> ApiError:
    """Gives any error its status. An unexpected one is logged, and its message kept from the client."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, RequestError):
        return ApiError(400, str(error), error.field)
    if isinstance(error, UnavailableError):
        return ApiError(503, str(error))
    _log.error("A request failed unexpectedly", exc_info=error)
    return ApiError(500, "the server failed unexpectedly; its log has the cause")


def raise_if_failed(event: Event) -> None:
    if event.finish_reason == "error":
        raise ApiError(500, f"generation failed: {event.stop_reason}")
    if event.finish_reason == "cancelled":
        raise ApiError(CANCELLED, "the request was cancelled")


@contextmanager
def renamed_fields(names: Mapping[str, str]) -> Iterator[None]:
    """Makes errors name fields as the client's protocol does."""
    try:
        yield
    except RequestError as error:
        raise RequestError(names.get(error.field, error.field), error.problem) from None
