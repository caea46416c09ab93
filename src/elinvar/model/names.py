"""Finds a tensor in a checkpoint. The decoder asks by Llama's names, whatever the family."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from numpy.typing import NDArray

from elinvar.checkpoint.quantized import shape_of
from elinvar.checkpoint.tensors import Tensors
from elinvar.errors import SetupError
from elinvar.model.config import DecoderConfig

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"

# What stands for "model.", depending on the class that was saved.
_ROOTS = ("model.", "", "transformer.", "model.language_model.", "language_model.model.")
_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)\.weight")


@dataclass(frozen=True)
class Source:
    """A stored tensor, and the part of it that is meant."""

    name: str
    expert: int | None = None
    """An index into its first dimension."""
    transposed: bool = False
    parts: tuple[int, ...] = ()
    """The numbers of rows that it joins, of which `part` is meant."""
    part: int = 0


Aliases: TypeAlias = Callable[[str, DecoderConfig], Iterable[Source]]


def fused(name: str, joined: str, **sizes: int) -> Iterator[Source]:
    """If the tensor belongs to one of the named modules, its rows in the module that joins them."""
    for index, module in enumerate(sizes):
        if f".{module}" in name:
            yield Source(name.replace(module, joined), parts=tuple(sizes.values()), part=index)


def stacked_experts(name: str, config: DecoderConfig) -> Iterator[Source]:
    """Transformers 5 and GGUF may keep all of a layer's experts in one tensor."""
    if config.mixture and (found := _EXPERT.fullmatch(name)):
        stack, size = f"{found[1]}.{found[3]}", config.mixture.size
        for source in (Source(stack), *fused(stack, "gate_up_proj", gate_proj=size, up_proj=size)):
            yield replace(source, expert=int(found[2]))


class NamedTensors:
    def __init__(self, tensors: Tensors, config: DecoderConfig, aliases: Aliases) -> None:
        self.stored = tensors
        self._config = config
        self._aliases = aliases

    def __contains__(self, name: str) -> bool:
        return any(source.name in self.stored for source in self._candidates(name))

    def read(self, name: str, shape: tuple[int, ...]) -> NDArray[Any]:
        if name == EMBEDDING and self._config.tied_head and name not in self:
            name = HEAD if HEAD in self else name
        source = next(
            (source for source in self._candidates(name) if source.name in self.stored), Source(name)
        )
        tensor = self.stored.tensor(source.name)
        expected = (sum(source.parts), *shape[1:]) if source.parts else shape
        if source.transposed:
            expected = expected[::-1]
        if source.expert is not None and self._config.mixture:
            expected = (self._config.mixture.experts, *expected)
        if shape_of(tensor) != expected:
            raise SetupError(
                f"{source.name} in {self.stored.path} has shape {shape_of(tensor)}, but config.json implies "
                f"{expected}"
            )
        tensor = tensor if source.expert is None else tensor[source.expert]
        start = sum(source.parts[: source.part])
        return (tensor.T if source.transposed else tensor)[start : start + shape[0]]

    def _candidates(self, name: str) -> Iterator[Source]:
        for source in (Source(name), *self._aliases(name, self._config)):
            for root in _ROOTS if source.name.startswith("model.") else ("", "language_model."):
                yield replace(source, name=root + source.name.removeprefix("model."))
