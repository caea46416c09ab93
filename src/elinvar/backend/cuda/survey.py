"""Learns what a forward pass needs, without running it."""

from typing import Any

from elinvar.backend.base import Attention, PackedMatrix, Rows
from elinvar.backend.cuda.ops import Tensor


class Survey:
    """Stands in for `Ops`."""

    def __init__(self) -> None:
        self.layers: list[Attention] = []
        self.vocabulary = self.context = 1 << 24
        self.uses_collective = False

    def embed(self, table: PackedMatrix, scale: float = 1.0, positions: PackedMatrix | None = None) -> Rows:
        self.vocabulary = min(self.vocabulary, table.outputs)
        self.context = min(self.context, positions.outputs if positions else self.context)
        return self._nothing()

    def attention(self, qkv: Rows, angles: Rows | None, layer: Attention) -> Rows:
        self.layers.append(layer)
        return qkv

    def __getattr__(self, operation: str) -> Any:
        return self._exchange if operation in ("all_gather", "send", "receive") else self._nothing

    def _exchange(self, *arguments: object) -> Rows:
        self.uses_collective = True
        return self._nothing()

    def _nothing(self, *arguments: object, **named: object) -> Rows:
        return Tensor(None, 0)
