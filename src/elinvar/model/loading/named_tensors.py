"""Finds a tensor in a checkpoint by the name that a layer asks for, and checks its shape."""

import math
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, TypeAlias

from numpy.typing import NDArray

from elinvar.checkpoint import quantized
from elinvar.checkpoint.tensors import Tensors
from elinvar.errors import SetupError
from elinvar.model.names import EMBEDDING, HEAD, Aliases, Source

Restore: TypeAlias = Callable[[str, NDArray[Any]], NDArray[Any]]
"""From a tensor's name and its stored values to those that the layer expects."""

# torch.compile, FSDP and activation checkpointing each put a module around another.
_WRAPPERS = re.compile(r"\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
# What stands before the text model's names, depending on the class that was saved.
_ROOT = re.compile(
    r"(module\.)?(model\.)?((language_model|bert|distilbert|mpnet|nomic_bert|roberta)\.)?"
    r"((model|transformer|backbone)\.)?"
)
_MXFP4_BLOCK = 32


def unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", name)


def rootless(name: str) -> str:
    """A name without the modules that hold the text model."""
    return _ROOT.sub("", unwrapped(name), count=1)


class NamedTensors:
    def __init__(
        self, tensors: Tensors, sources: Aliases, is_tied: bool, restore: Restore | None = None
    ) -> None:
        """`sources` gives every place where a tensor may be stored, the usual one last."""
        self.stored = tensors
        self.used: set[str] = set()
        """The stored names of the tensors that were checked or read."""
        self._sources = sources
        self._is_tied = is_tied
        self._restore = restore
        self._stored_names = {rootless(name): name for name in tensors.shapes}

    def __contains__(self, name: str) -> bool:
        return self._find(self._sources(name)) is not None

    def check(self, name: str, shape: tuple[int, ...]) -> Source:
        """Raises unless the tensor is stored, with this shape. Reads none of it."""
        source = self._find(self._sources(name))
        if source is None and name == EMBEDDING and self._is_tied:
            source = self._find(self._sources(HEAD))
        if source is None:
            raise self._lacking([*self._sources(name)][-1].name)
        if source.parts and not source.shape and source.parts[source.part] != shape[0]:
            raise SetupError(f"{source.name} in {self.stored.path} does not hold {shape[0]} rows for {name}")
        for piece in _pieces(source, shape):
            self._check_piece(piece)
        return source

    def read(self, name: str, shape: tuple[int, ...]) -> NDArray[Any]:
        """Dimensions of 1 do not matter, and a vector may be stored in any shape."""
        source = self.check(name, shape)
        tensor, *others = map(self._read_piece, _pieces(source, shape))
        if source.mxfp4:
            if tensor.dtype != "uint8" or others[0].dtype != "uint8":
                raise SetupError(f"{source.name}_blocks in {self.stored.path} is not MXFP4")
            tensor = quantized.join_mxfp4(tensor, others.pop(0))
        if source.convert:
            tensor = source.convert(tensor, *others)
        if source.transposed:
            tensor = (quantized.to_floats(tensor) if quantized.block_type(tensor) else tensor).T
        if source.parts:
            tensor = part_of(tensor, source)
        tensor = _reshaped(tensor, shape)
        return self._restore(name, tensor) if self._restore else tensor

    def _find(self, sources: Iterable[Source]) -> Source | None:
        for source in sources:
            if rootless(source.name) + ("_blocks" if source.mxfp4 else "") in self._stored_names:
                return source
        return None

    def _check_piece(self, piece: Source) -> None:
        if (name := self._stored_names.get(rootless(piece.name))) is None:
            raise self._lacking(piece.name)
        self.used.add(name)
        found = self.stored.shapes[name]
        if piece.experts:
            expected = (piece.experts, *piece.shape)
            fits = len(found) > 1 and found[0] == piece.experts and _fits(found[1:], piece.shape)
        else:
            expected = piece.shape
            fits = _fits(found, expected)
        if not fits or (piece.experts and piece.expert >= piece.experts):
            raise SetupError(
                f"{name} in {self.stored.path} has shape {found}, but its config implies {expected}"
            )

    def _read_piece(self, piece: Source) -> NDArray[Any]:
        name = self._stored_names[rootless(piece.name)]
        return _reshaped(self.stored.tensor(name, piece.expert if piece.experts else None), piece.shape)

    def _lacking(self, name: str) -> SetupError:
        return SetupError(f"the weights in {self.stored.path} lack the tensor {name}; download them again")


def _pieces(source: Source, shape: tuple[int, ...]) -> list[Source]:
    """The stored tensors behind a source, each with its shape."""
    if source.parts:
        shape = (sum(source.parts), *shape[1:])
    if source.transposed:
        shape = shape[::-1]
    shape = source.shape or shape
    if not source.mxfp4:
        return [replace(source, shape=shape), *source.beside]
    blocks = (*shape[:-1], -(-shape[-1] // _MXFP4_BLOCK))
    return [
        replace(source, name=f"{source.name}_blocks", shape=(*blocks, _MXFP4_BLOCK // 2)),
        replace(source, name=f"{source.name}_scales", shape=blocks),
        *source.beside,
    ]


def _fits(found: tuple[int, ...], expected: tuple[int, ...]) -> bool:
    if len(expected) == 1:
        return math.prod(found) == expected[0]
    return [size for size in found if size != 1] == [size for size in expected if size != 1]


def _reshaped(tensor: NDArray[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    if quantized.shape_of(tensor) == shape:
        return tensor
    if quantized.block_type(tensor):
        if quantized.shape_of(tensor)[-1:] == shape[-1:]:
            return tensor.reshape(*shape[:-1], -1)
        tensor = quantized.to_floats(tensor)
    return tensor.reshape(shape)


def part_of(tensor: NDArray[Any], source: Source) -> NDArray[Any]:
    """The rows that are meant, of a tensor that joins several modules'."""
    start = sum(source.parts[: source.part]) // source.groups
    rows = source.parts[source.part] // source.groups
    grouped = tensor.reshape(source.groups, -1, *tensor.shape[1:])  # [groups, rows of all parts, ...]
    return grouped[:, start : start + rows].reshape(-1, *tensor.shape[1:])
