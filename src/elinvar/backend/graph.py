"""A recorded forward pass: plain data, which each back end runs in its own way."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias


class Shape(NamedTuple):
    """The shape of activations, `[tokens * fanout, width]`. Only the batch knows the number of tokens."""

    width: int
    outputs_only: bool = False
    """Has rows only for the tokens that get logits."""
    fanout: int = 1
    """Rows for each token: more than one between the matrices of its experts."""


@dataclass(frozen=True, eq=False)
class Node:
    """One operation, which also stands for its result. An optional argument that is absent is None."""

    op: str
    shape: Shape
    inputs: Mapping[str, "Node | None"] = field(repr=False)
    attributes: Mapping[str, Any] = field(repr=False)

    @property
    def width(self) -> int:
        return self.shape.width


Rows: TypeAlias = Node
"""Activations as a model sees them: a row of float32 for each token of the batch."""


@dataclass(frozen=True)
class Graph:
    nodes: Sequence[Node]
    """In the order in which they run."""
    output: Node

    def find(self, *ops: str) -> list[Node]:
        return [node for node in self.nodes if node.op in ops]

    def schedule(self) -> Iterator[tuple[Node, list[Node]]]:
        """Each node, with the inputs that it is the last to read, whose memory is then free."""
        last_reader = {source: node for node in self.nodes for source in node.inputs.values() if source}
        last_reader.pop(self.output, None)
        for node in self.nodes:
            sources = dict.fromkeys(node.inputs.values())
            yield node, [source for source in sources if source and last_reader.get(source) is node]
