"""Tells protocols apart where they share a path."""

from typing import Any, Literal

from elinvar.server.preparation.parsing import Body, Data, parse
from elinvar.server.preparation.served_model import ServedModel


class _Probe(Body):
    inputs: Any = None
    messages: Any = None


def read_kind(served: ServedModel, data: Data) -> Literal["tgi", "chat", "completion"]:
    body = parse(served, _Probe, data)
    if body.inputs is not None:
        return "tgi"
    return "completion" if body.messages is None else "chat"
