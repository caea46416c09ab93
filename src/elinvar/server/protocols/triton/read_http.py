"""In the sandbox: reads the bodies of the /v2 routes."""

from typing import Any

import pydantic

from elinvar.errors import RequestError
from elinvar.server.preparation.parsing import Body, Data, parse
from elinvar.server.preparation.served_model import ServedModel
from elinvar.server.protocols.triton import codec, models
from elinvar.server.protocols.triton.models import Model
from elinvar.server.protocols.triton.reading import Prepared, read_tensors
from elinvar.server.serializing import Json

HEADER_LENGTH = "Inference-Header-Content-Length"


class _Parameters(Body):
    binary_data_size: int | None = None
    binary_data: bool | None = None
    binary_data_output: bool | None = None


class _Input(Body):
    name: str
    datatype: str
    shape: list[int]
    data: list[Any] | None = None
    parameters: _Parameters | None = None


class _WantedOutput(Body):
    name: str
    parameters: _Parameters | None = None


class _InferBody(Body):
    id: str = ""
    inputs: list[_Input]
    outputs: list[_WantedOutput] | None = None
    parameters: _Parameters | None = None


class _GenerateBody(Body):
    """The body of `generate`. Inputs go by their names, at the top or in `parameters`."""

    model_config = pydantic.ConfigDict(extra="allow")

    id: str = ""
    parameters: Json | None = None


def read_infer(
    served: ServedModel, data: Data, model_name: str, header_length: str | None
) -> tuple[Prepared, set[str]]:
    """The inference, and the names of the outputs that are wanted as binary data."""
    split = str(len(data)) if header_length is None else header_length
    if not (split.isascii() and split.isdigit() and len(split) < 20 and int(split) <= len(data)):
        raise RequestError(HEADER_LENGTH, f"must be a number from 0 to the body's {len(data)} bytes")
    body = parse(served, _InferBody, data[: int(split)])
    wanted = {output.name: output.parameters or _Parameters() for output in body.outputs or ()}
    tensors = _read_inputs(body, memoryview(data)[int(split) :])
    prepared = read_tensors(served, models.model_named(model_name), body.id, tensors, list(wanted))

    def is_binary(name: str) -> bool:
        asked = wanted.get(name, _Parameters()).binary_data
        return bool(body.parameters and body.parameters.binary_data_output) if asked is None else asked

    return prepared, set(filter(is_binary, prepared.wanted))


def read_generate(served: ServedModel, data: Data, model_name: str) -> Prepared:
    model = models.model_named(model_name)
    body = parse(served, _GenerateBody, data)
    return read_tensors(served, model, body.id, _read_named_inputs(model, body), [])


def _read_inputs(body: _InferBody, binary: memoryview) -> dict[str, codec.Tensor]:
    decoded = {}
    at = 0
    for given in body.inputs:
        name = given.name[:100] or "an input without a name"
        size = given.parameters.binary_data_size if given.parameters else None
        if name in decoded:
            raise RequestError(name, "is given twice")
        if size is None:
            decoded[name] = codec.from_values(name, given.datatype, given.shape, given.data or [])
        elif 0 <= size <= len(binary) - at:
            decoded[name] = codec.from_raw(name, given.datatype, given.shape, bytes(binary[at : at + size]))
            at += size
        else:
            raise RequestError(
                name, f"has a binary_data_size of {size}, but {len(binary) - at} bytes are left"
            )
    if at < len(binary):
        raise RequestError("body", f"has {len(binary) - at} bytes of binary data that belong to no input")
    return decoded


def _read_named_inputs(model: Model, body: _GenerateBody) -> dict[str, codec.Tensor]:
    """Gives plain JSON values the types and shapes of the model's inputs."""
    decoded = {}
    for name, value in ((body.parameters or {}) | (body.model_extra or {})).items():
        if value is None:
            continue
        values = value if isinstance(value, list) else [value]
        if name in models.UNSUPPORTED and any(each != models.UNSUPPORTED[name] for each in values):
            raise RequestError(name, "is not supported")
        # Clients written for other servers send their stop strings under this name.
        if name == "stop" and not isinstance(value, bool):
            name = "stop_words"
        if (spec := model.inputs.get(name)) and values:
            count = sum(len(each) if isinstance(each, list) else 1 for each in values)
            # A scalar input has a row for each value. Any other has one row, whose last axis is free.
            shape = [count, 1] if spec.dims == (1,) else [1, *spec.dims[:-1], count // max(spec.dims[0], 1)]
            decoded[name] = codec.from_values(name, spec.datatype, shape, values)
    return decoded
