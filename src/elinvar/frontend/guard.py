"""Keeps the libraries that read users' input from harming the calling process."""

from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext
from typing import Any, TypeVar

from elinvar.errors import RequestError, UnavailableError
from elinvar.frontend.fields import clients_name
from elinvar.sandbox import Sandbox, SandboxError, SandboxLostError
from elinvar.sandbox.subject import Subject

_T = TypeVar("_T")

_MEMORY_BYTES = 1 << 30
_SECONDS = 30


def blaming(field: str) -> AbstractContextManager[None]:
    """If the block ends its sandbox process, the error names this field."""
    subject = Subject.of_this_process
    return subject.set_to(clients_name(field)) if subject else nullcontext()


class Guard:
    """Runs calls in a sandbox process: in this one if it is one, as on a server, or else in a new one."""

    def __init__(self) -> None:
        self._sandbox = Sandbox()

    def __reduce__(self) -> tuple[Any, ...]:
        return Guard, ()

    def run(self, field: str, function: Callable[..., _T], *arguments: Any) -> _T:
        """The call's result. If it crashes, or runs out of time or memory, `field` is refused."""
        if Subject.of_this_process:
            with blaming(field):
                return function(*arguments)
        with closing(self._sandbox.fork(_MEMORY_BYTES)) as process:
            try:
                result: _T = process.call(_without_state, function, *arguments, seconds=_SECONDS)
            except SandboxLostError as error:
                raise UnavailableError(f"{field} {error}") from None
            except SandboxError as error:
                raise RequestError(field, str(error)) from None
        return result

    def close(self) -> None:
        self._sandbox.close()


def _without_state(state: None, function: Callable[..., _T], *arguments: Any) -> _T:
    return function(*arguments)
