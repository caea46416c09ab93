"""In the sandbox: the little of a body that decides who reads the rest."""

from typing import Any, Literal, NamedTuple, TypeAlias

from elinvar.server.preparation.parsing import Body, Data, parse
from elinvar.server.preparation.served_model import ServedModel

Kind: TypeAlias = Literal["tgi", "text", "texts", "chat", "completion", "embedding", "rerank"]
"""The first three have `inputs`: with TGI's settings, alone, or as a list."""

# No served name is longer, since no path is.
_MAX_NAME_CHARS = 5000


class Outline(NamedTuple):
    model: str | None
    previous_response_id: str | None
    kind: Kind
    """Tells protocols apart where they share a path."""


class _Probe(Body):
    model: Any = None
    previous_response_id: Any = None
    inputs: Any = None
    parameters: Any = None
    stream: Any = None
    messages: Any = None
    prompt: Any = None
    input: Any = None
    query: Any = None


def read_outline(served: ServedModel, data: Data) -> Outline:
    """It is the same for every model. A field of the wrong type is left for the route's reader to refuse."""
    body = parse(served, _Probe, data)
    adapter_id = body.parameters.get("adapter_id") if isinstance(body.parameters, dict) else None  # TGI's.
    return Outline(_text(adapter_id or body.model), _text(body.previous_response_id), _kind(body))


def _text(value: object) -> str | None:
    return value[:_MAX_NAME_CHARS] if isinstance(value, str) else None


def _kind(body: _Probe) -> Kind:
    if isinstance(body.inputs, list):
        return "texts"
    if body.inputs is not None:
        return "text" if body.parameters is None and body.stream is None else "tgi"
    if body.messages is not None:
        return "chat"
    if body.prompt is None and body.input is not None:
        return "embedding"
    if body.prompt is None and body.query is not None:
        return "rerank"
    return "completion"
