"""JSON bodies. Parsing one takes time and memory without bound, so only a sandbox process does it."""

import codecs
from typing import TypeAlias, TypeVar

import numpy as np
import pydantic

from elinvar.errors import RequestError
from elinvar.server.preparation.served_model import ServedModel

Data: TypeAlias = bytes | bytearray

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_DEPTH_STEPS = np.zeros(256, np.int8)
_DEPTH_STEPS[list(b"[{")] = 1
_DEPTH_STEPS[list(b"]}")] = -1
_MARKS_PER_SLICE = 1 << 16


class Body(pydantic.BaseModel):
    """A request's JSON. Unknown fields are ignored, and no type is converted to another."""

    model_config = pydantic.ConfigDict(strict=True, defer_build=True)


_Body = TypeVar("_Body", bound=Body)


def parse(served: ServedModel, kind: type[_Body], data: Data) -> _Body:
    """The body's first fault becomes a `RequestError` that names the field."""
    if data.count(b"[") + data.count(b"{") > served.limits.max_json_depth:
        served.limits.check("max_json_depth", "body", _depth(data))
    if data.startswith(codecs.BOM_UTF8):
        data = data[len(codecs.BOM_UTF8) :]
    try:
        return kind.model_validate_json(data)
    except pydantic.ValidationError as invalid:
        error = invalid.errors(include_input=False)[0]
        if error["type"] == "json_invalid":
            _check_utf8(data)
        field = "".join(
            f"[{part}]" if isinstance(part, int) else f".{part[:40]}" for part in error["loc"]
        ).lstrip(".")
        problem = "is required" if error["type"] == "missing" else f"is invalid: {error['msg']}"
        raise RequestError(field or "body", problem) from None


def _check_utf8(data: Data) -> None:
    try:
        data.decode()
    except UnicodeDecodeError as error:
        raise RequestError(
            "body",
            f"is not UTF-8, at byte {error.start}; send JSON in UTF-8, and name any compression in "
            "Content-Encoding",
        ) from None


def _depth(data: Data) -> int:
    """How deeply brackets nest outside strings."""
    structure = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    marks = np.frombuffer(structure, np.uint8)
    outside = marks[~np.logical_xor.accumulate(marks == ord('"'))]
    depth = 0
    deepest = 0
    for start in range(0, len(outside), _MARKS_PER_SLICE):
        depths = depth + _DEPTH_STEPS[outside[start : start + _MARKS_PER_SLICE]].cumsum()
        depth = int(depths[-1])
        deepest = max(deepest, int(depths.max()))
    return deepest
