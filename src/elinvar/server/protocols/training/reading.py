"""In the sandbox: the bodies of the routes that load and unload."""

from typing import Annotated, Literal, TypeVar

import pydantic

from elinvar.server.preparation.parsing import Body, Data, parse
from elinvar.server.preparation.served_model import ServedModel

_Text = Annotated[str, pydantic.Field(min_length=1, max_length=4096)]


class LoadAdapterBody(Body):
    lora_name: _Text
    lora_path: _Text
    load_inplace: bool = False
    model: _Text | None = None


class UnloadAdapterBody(Body):
    lora_name: _Text


class UpdateWeightsBody(Body):
    model_path: _Text
    load_format: Literal["auto", "safetensors", "gguf"] | None = None
    abort_all_requests: bool = False
    model: _Text | None = None


_Body = TypeVar("_Body", bound=Body)


def read_body(served: ServedModel, data: Data, kind: type[_Body]) -> _Body:
    return parse(served, kind, data)
