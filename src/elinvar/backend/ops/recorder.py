"""What every group of operations is built on."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from elinvar.backend.graph import Node, Rows, Shape
from elinvar.backend.spans import CacheShape, GroupShape, StateShape

_Kind = TypeVar("_Kind", CacheShape, StateShape)


class Recorder:
    def __init__(self, caches: Sequence[GroupShape]) -> None:
        self.nodes: list[Node] = []
        self._caches = caches

    def _cache(self, group: int, kind: type[_Kind]) -> _Kind:
        shape = self._caches[group] if 0 <= group < len(self._caches) else None
        if not isinstance(shape, kind):
            raise ValueError(f"there is no cache group {group} for this kind of layer")
        return shape

    def _add(self, op: str, shape: Shape, inputs: Mapping[str, Rows | None], /, **attributes: Any) -> Rows:
        node = Node(op, shape, inputs, attributes)
        self.nodes.append(node)
        return node
