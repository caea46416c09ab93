"""In the sandbox: the little of a body that decides who reads the rest."""

from typing import Any, Literal, NamedTuple, TypeAlias

from elinvar.server.preparation.parsing import Body, Data, parse
from elinvar.server.preparation.served_model import ServedModel

Kind: TypeAlias = Literal["tgi", "chat", "completion"]

# No served name is longer, since no path is.
_MAX_NAME_CHARS = 5000


class Outline(NamedTuple):
    model: str | None
    name: str | None
    """What some of Ollama's clients send for `model`."""
    previous_response_id: str | None
    kind: Kind
    """Tells protocols apart where they share a path."""


class _Probe(Body):
    model: Any = None
    name: Any = None
    previous_response_id: Any = None
    inputs: Any = None
    messages: Any = None


def read_outline(served: ServedModel, data: Data) -> Outline:
    """It is the same for every model. A field of the wrong type is left for the route's reader to refuse."""
    body = parse(served, _Probe, data)
    return Outline(_text(body.model), _text(body.name), _text(body.previous_response_id), _kind(body))


def _text(value: object) -> str | None:
    return value[:_MAX_NAME_CHARS] if isinstance(value, str) else None


def _kind(body: _Probe) -> Kind:
    if body.inputs is not None:
        return "tgi"
    return "completion" if body.messages is None else "chat"
