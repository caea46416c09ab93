"""Finds a tensor in a checkpoint by Llama's name for it, and checks its shape."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from elinvar.checkpoint.quantized import shape_of
from elinvar.checkpoint.tensors import Tensors
from elinvar.errors import SetupError
from elinvar.model.decoder import Decoder
from elinvar.model.names import EMBEDDING, HEAD, Source

# What stands for "model.", depending on the class that was saved.
_MODEL_ROOTS = ("model.", "", "transformer.", "model.language_model.", "language_model.model.")
# What stands before the other names.
_OTHER_ROOTS = ("", "language_model.")


class NamedTensors:
    def __init__(self, tensors: Tensors, decoder: Decoder) -> None:
        self.stored = tensors
        self._aliases = decoder.aliases
        self._is_tied = decoder.lm_head.tied

    def __contains__(self, name: str) -> bool:
        return self._find(name) is not None

    def read(self, name: str, shape: tuple[int, ...]) -> NDArray[Any]:
        source = self._find(name)
        if source is None and name == EMBEDDING and self._is_tied:
            source = self._find(HEAD)
        # Without a source, the checkpoint raises its own error for the name.
        source = source or Source(name)
        tensor = self.stored.tensor(source.name)
        expected = _stored_shape(source, shape)
        if shape_of(tensor) != expected:
            raise SetupError(
                f"{source.name} in {self.stored.path} has shape {shape_of(tensor)}, but config.json implies "
                f"{expected}"
            )
        if source.experts:
            tensor = tensor[source.expert]
        if source.transposed:
            tensor = tensor.T
        start = sum(source.parts[: source.part])
        return tensor[start : start + shape[0]]

    def _find(self, name: str) -> Source | None:
        return next((source for source in self._candidates(name) if source.name in self.stored), None)

    def _candidates(self, name: str) -> Iterator[Source]:
        for source in (Source(name), *self._aliases(name)):
            roots = _MODEL_ROOTS if source.name.startswith("model.") else _OTHER_ROOTS
            for root in roots:
                yield replace(source, name=root + source.name.removeprefix("model."))


def _stored_shape(source: Source, shape: tuple[int, ...]) -> tuple[int, ...]:
    if source.parts:
        shape = (sum(source.parts), *shape[1:])
    if source.transposed:
        shape = shape[::-1]
    if source.experts:
        shape = (source.experts, *shape)
    return shape
