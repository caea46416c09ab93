"""The names by which errors refer to the fields of a request."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

from elinvar.errors import RequestError

_renamings: ContextVar[tuple[Mapping[str, str], ...]] = ContextVar("renamings", default=())


@contextmanager
def renamed_fields(names: Mapping[str, str]) -> Iterator[None]:
    """Makes errors name fields as the client's protocol does."""
    token = _renamings.set((names, *_renamings.get()))
    try:
        yield
    except RequestError as error:
        error.field = names.get(error.field, error.field)
        error.args = (error.field, *error.args[1:])  # It is pickled by these.
        raise
    finally:
        _renamings.reset(token)


def clients_name(field: str) -> str:
    """The name that an error for `field` would get, if it were raised here."""
    for names in _renamings.get():
        field = names.get(field, field)
    return field
