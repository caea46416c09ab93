"""Tensor names. Layers ask by Llama's, and a family gives aliases for those stored under others."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TypeAlias

EMBEDDING = "model.embed_tokens.weight"
POSITIONS = "model.embed_positions.weight"
HEAD = "lm_head.weight"

_EXPERT = re.compile(r"(?P<stack>.*\.experts)\.(?P<index>\d+)\.(?P<module>\w+)\.weight")


@dataclass(frozen=True)
class Source:
    """A stored tensor, and the part of it that is meant."""

    name: str
    experts: int = 0
    """If not 0, the size of a first dimension, in which `expert` is meant."""
    expert: int = 0
    transposed: bool = False
    parts: tuple[int, ...] = ()
    """The numbers of rows that it joins, of which `part` is meant."""
    part: int = 0


Aliases: TypeAlias = Callable[[str], Iterable[Source]]
"""From Llama's name of a tensor to the other places where it may be stored."""


def no_aliases(name: str) -> Iterable[Source]:
    return ()


def fused(name: str, joined: str, **sizes: int) -> Iterator[Source]:
    """If the tensor belongs to one of the named modules, its rows in the module that joins them."""
    for index, module in enumerate(sizes):
        if f".{module}" in name:
            yield Source(name.replace(module, joined), parts=tuple(sizes.values()), part=index)


def stacked_experts(name: str, experts: int, size: int) -> Iterator[Source]:
    """An expert's matrix within one tensor for all of a layer's, as Transformers 5 and GGUF store them."""
    if found := _EXPERT.fullmatch(name):
        stack = f"{found['stack']}.{found['module']}"
        for source in (Source(stack), *fused(stack, "gate_up_proj", gate_proj=size, up_proj=size)):
            yield replace(source, experts=experts, expert=int(found["index"]))


def renamed(name: str, replacements: dict[str, str]) -> str:
    for llama_name, stored_name in replacements.items():
        name = name.replace(llama_name, stored_name)
    return name
