"""Failures in a form that each protocol can put in its own words."""

import logging

from elinvar.errors import RequestError, UnavailableError

_log = logging.getLogger(__name__)


class ApiError(Exception):
    def __init__(self, status: int, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        """The HTTP status that fits best."""
        self.message = message
        self.field = field


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, RequestError):
        return ApiError(400, str(error), error.field)
    if isinstance(error, UnavailableError):
        return ApiError(503, str(error))
    _log.error("A request failed unexpectedly", exc_info=error)
    return ApiError(500, "the server failed unexpectedly; its log has the cause")
