"""A LoRA adapter as workers get it: checked, and by the names that the model's layers ask for."""

from collections.abc import Iterator, Sequence

import ml_dtypes
import msgspec
import numpy as np

from elinvar.backend.weights import Factors
from elinvar.model.layers.weights import Part


class LoraModule(msgspec.Struct, frozen=True, array_like=True):
    """It adds `scale * b @ a` to a module's weight."""

    rank: int
    scale: float
    is_bf16: bool
    """Otherwise its matrices are float32."""
    a: bytes
    """[rank, inputs]"""
    b: bytes
    """[outputs, rank]"""


class Adapter(msgspec.Struct, frozen=True):
    digest: str
    """Of its original values and scales. It is all that fingerprints and caches know of it."""
    modules: dict[str, LoraModule]

    def at_sites(self, parts: Sequence[Part]) -> dict[int, Factors]:
        """The factors for one shard's own rows. A part's index is its site."""
        sites = {}
        for site, part in enumerate(parts):
            own = part.split.own
            if own and (module := self.modules.get(part.module)):
                dtype = ml_dtypes.bfloat16 if module.is_bf16 else np.float32
                a = np.frombuffer(module.a, dtype).reshape(module.rank, -1)
                b = np.frombuffer(module.b, dtype).reshape(-1, module.rank)
                sites[site] = Factors(a, part.select(b)[own.start : own.stop], module.scale)
        return sites

    def pieces(self, size: int) -> Iterator["Adapter"]:
        """Its modules, about `size` bytes at a time."""
        piece: dict[str, LoraModule] = {}
        filled = 0
        for name, module in self.modules.items():
            if filled >= size:
                yield Adapter(self.digest, piece)
                piece = {}
                filled = 0
            piece[name] = module
            filled += len(module.a) + len(module.b)
        yield Adapter(self.digest, piece)
