"""The ways in which clients ask for a format, as sampling settings."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from elinvar.errors import RequestError
from elinvar.frontend.fields import renamed_fields
from elinvar.sampling.params import FORMATS

ANY_OBJECT = {"type": "object"}


def format_settings(field: str, given: object) -> dict[str, Any]:
    """The sampling settings for a format, in either of OpenAI's forms, Anthropic's or TGI's."""
    match given:
        case None | {"type": "text"}:
            return {}
        case {"type": "regex", "value": str(pattern)}:
            return {"regex": pattern}
        case (
            {"type": "json_schema", "json_schema": {"schema": schema}}
            | {"type": "json_schema", "value": {"schema": schema}}
            | {"type": "json_schema" | "json_object", "schema": schema}
            | {"type": "json" | "json_schema" | "json_object", "value": schema}
        ) if schema is not None:
            return {"json_schema": schema}
        case {"type": "json_object"}:
            return {"json_schema": ANY_OBJECT}
    raise RequestError(field, 'must have the type "text", "json_object", or "json_schema" with a schema')


@contextmanager
def format_named(field: str) -> Iterator[None]:
    """Makes errors in a format name the client's field."""
    with renamed_fields(dict.fromkeys(FORMATS, field)):
        yield
