"""In the sandbox: reads an InferRequest."""

from typing import NamedTuple

from elinvar.errors import RequestError
from elinvar.server.preparation.parsing import Data
from elinvar.server.preparation.served_model import ServedModel
from elinvar.server.protocols.triton import codec, models
from elinvar.server.protocols.triton.reading import MAX_ID_CHARS, Prepared, read_tensors
from elinvar.server.protos import POOL, decode, message_class

_InferRequest = message_class(POOL.FindMessageTypeByName("inference.InferRequest"))
_CONTENTS = {
    "BOOL": "bool_contents",
    "BYTES": "bytes_contents",
    "INT64": "int64_contents",
    "UINT64": "uint64_contents",
    "FP32": "fp32_contents",
    "FP64": "fp64_contents",
    **dict.fromkeys(["INT8", "INT16", "INT32"], "int_contents"),
    **dict.fromkeys(["UINT8", "UINT16", "UINT32"], "uint_contents"),
}


class Identity(NamedTuple):
    """What tells a stream's client which request a response belongs to."""

    id: str
    model_name: str
    model_version: str


def read_identity(served: ServedModel, data: Data) -> Identity:
    message = decode(_InferRequest, data)
    return Identity(
        message.id[:MAX_ID_CHARS], message.model_name[:MAX_ID_CHARS], message.model_version[:MAX_ID_CHARS]
    )


def read_message(served: ServedModel, data: Data) -> Prepared:
    message = decode(_InferRequest, data)
    model = _model(served, message.model_name, message.model_version)
    raw = message.raw_input_contents
    if raw and len(raw) != len(message.inputs):
        raise RequestError("raw_input_contents", f"has {len(raw)} entries for {len(message.inputs)} inputs")
    decoded = {}
    for index, given in enumerate(message.inputs):
        name = given.name[:100] or "an input without a name"
        shape = list(given.shape)
        if name in decoded:
            raise RequestError(name, "is given twice")
        if raw:
            decoded[name] = codec.from_raw(name, given.datatype, shape, raw[index])
        else:
            values = list(getattr(given.contents, _CONTENTS.get(given.datatype, "fp32_contents")))
            decoded[name] = codec.from_values(name, given.datatype, shape, values)
    return read_tensors(served, model, message.id, decoded, [output.name for output in message.outputs])


def _model(served: ServedModel, name: str, version: str) -> models.Model:
    if name not in models.MODELS and not served.names.matching(name):
        raise models.unknown_model(name, models.MODELS)
    models.check_version(name, version)
    return models.model_named(name)
