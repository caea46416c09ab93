"""What the input pipeline asks of a server's limits."""

from typing import Protocol

from elinvar.request.request import Request


class InputLimits(Protocol):
    """A server's limits on one call. The Python API has none."""

    def check(self, limit: str, field: str, size: int) -> None:
        """Raises `RequestError` for `field`, if `size` is over the limit of that name."""

    def admit(self, request: Request) -> None:
        """Counts one of the call's requests, and raises `RequestError` once they cost too much."""

    def spend(self, size: int) -> None:
        """Like `admit`, for so many bytes."""
