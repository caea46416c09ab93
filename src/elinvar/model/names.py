"""Tensor names. Layers ask by Llama's, and a family gives aliases for those stored under others."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from numpy.typing import NDArray

EMBEDDING = "model.embed_tokens.weight"
POSITIONS = "model.embed_positions.weight"
TOKEN_TYPES = "model.embed_token_types.weight"
HEAD = "lm_head.weight"

EXPERT = re.compile(r"(?P<stack>.*\.experts)\.(?P<index>\d+)\.(?P<module>\w+)\.(?P<kind>weight|bias)")


@dataclass(frozen=True)
class Source:
    """A stored tensor, and the way from it to the one that is meant. The steps are in this order."""

    name: str
    experts: int = 0
    """If not 0, the size of a first dimension, in which `expert` is meant."""
    expert: int = 0
    mxfp4: bool = False
    """Whether it is stored in MXFP4, as the bytes of `{name}_blocks` and `{name}_scales`."""
    shape: tuple[int, ...] = ()
    """The stored shape, or one expert's, if the other fields do not imply it."""
    beside: tuple["Source", ...] = ()
    """Further tensors for `convert`, each with its `shape`."""
    convert: Callable[..., NDArray[Any]] | None = None
    """Is given the tensor and those `beside` it. They may be quantized blocks."""
    transposed: bool = False
    parts: tuple[int, ...] = ()
    """The numbers of rows that it joins, of which `part` is meant."""
    part: int = 0
    groups: int = 1
    """The parts take turns this many times, each with an equal share of its rows."""


Aliases: TypeAlias = Callable[[str], Iterable[Source]]
"""From Llama's name of a tensor to other places where it may be stored. The first that exists is used."""


def no_aliases(name: str) -> Iterable[Source]:
    return ()


def fused(name: str, joined: str, **sizes: int) -> Iterator[Source]:
    """If the tensor belongs to one of the named modules, its rows in the module that joins them."""
    for index, module in enumerate(sizes):
        if f".{module}" in name:
            yield Source(name.replace(module, joined), parts=tuple(sizes.values()), part=index)


def stacked_experts(
    name: str, experts: int, size: int, transposed: bool = False, interleaved: bool = False
) -> Iterator[Source]:
    """An expert's matrix or bias within one tensor for all of a layer's, as Transformers 5 stores them.

    `size` is the rows of a gate, which are `interleaved` if each is followed by its row of `up_proj`.
    Only float matrices can be `transposed`.
    """
    if not (found := EXPERT.fullmatch(name)):
        return
    stack = f"{found['stack']}.{found['module']}"
    for source in (Source(stack), *fused(stack, "gate_up_proj", gate_proj=size, up_proj=size)):
        groups = size if interleaved and source.parts else 1
        source = replace(source, experts=experts, expert=int(found["index"]), groups=groups)
        if found["kind"] == "bias":
            yield replace(source, name=f"{source.name}_bias")
        else:
            yield replace(source, transposed=transposed)
            yield replace(source, mxfp4=True)


def renamed(name: str, replacements: Mapping[str, str]) -> str:
    for llama_name, stored_name in replacements.items():
        name = name.replace(llama_name, stored_name)
    return name
