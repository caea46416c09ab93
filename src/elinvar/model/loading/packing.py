"""Weights that are packed from a checkpoint while they load."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from elinvar.backend.base import Backend, Floats, PackedMatrix, Quantization
from elinvar.backend.weights import Widen
from elinvar.checkpoint import quantized
from elinvar.errors import SetupError
from elinvar.model.layers.weights import Part, Weights
from elinvar.model.loading.named_tensors import NamedTensors
from elinvar.model.parallel import Shard


class CheckpointWeights(Weights):
    """Packs one matrix at a time, so the checkpoint is never in memory beside its packed copy."""

    def __init__(
        self,
        checkpoint: NamedTensors,
        backend: Backend,
        packer: Backend,
        quantization: Quantization,
        shard: Shard,
        on_packed: Callable[[int], None],
        keeps_mxfp4: bool = True,
    ) -> None:
        """`packer` is the `Host`'s, and `on_packed` is told the number of weights in each matrix."""
        super().__init__(quantization)
        self.vectors: dict[str, Floats] = {}
        self.matrices: dict[str, PackedMatrix] = {}
        self.widened: set[str] = set()
        """GGUF types that could not be kept as they are."""
        self._checkpoint = checkpoint
        self._backend = backend
        self._on_packed = on_packed
        self._packer = packer
        self._shard = shard
        self._kept = {kind for kind in quantized.KEPT if kind != "MXFP4" or keeps_mxfp4}
        self._turns = itertools.cycle(range(shard.ranks))

    def close(self) -> None:
        del self._checkpoint, self._packer

    def floats(self, name: str, shape: tuple[int, ...]) -> Floats:
        self.vectors[name] = quantized.to_floats(self._read(name, shape))
        self._record_served(name, self.vectors[name])
        return self.vectors[name]

    def matrix(
        self, parts: Sequence[Part], inputs: int, quantization: Quantization, gated: bool
    ) -> PackedMatrix:
        modules = {part.module: part.outputs for part in parts}
        stored = {module: self._read(f"{module}.weight", (rows, inputs)) for module, rows in modules.items()}
        tensors = [part.select(stored[part.module]) for part in parts]
        tensors, quantization, widen = self._choose_format(tensors, quantization)
        name = parts[0].label
        if self._shard.ranks == 1:
            whole = self._packer.pack(tensors, quantization, gated, None, widen)
            self._record_served(name, whole)
            matrix = self._backend.place(whole)
        else:
            # A digest must not depend on the split, so the ranks take turns to pack a whole matrix.
            if next(self._turns) == self._shard.rank:
                self._record_served(name, self._packer.pack(tensors, quantization, gated, None, widen))
            kept = [part.split.own for part in parts]
            matrix = self._backend.pack(tensors, quantization, gated, kept, widen)
        self.matrices[name] = matrix
        self._checkpoint.stored.release()
        self._on_packed(inputs * sum(part.split.total for part in parts))
        return matrix

    def _choose_format(
        self, tensors: list[NDArray[Any]], quantization: Quantization
    ) -> tuple[list[NDArray[Any]], Quantization, Widen | None]:
        """How one matrix's tensors are to be packed under a recipe."""
        types = {quantized.block_type(tensor) for tensor in tensors}
        # No recipe would make these smaller, and each would lose some of their values.
        if types == {"MXFP4"} and "MXFP4" in self._kept:
            return tensors, "none", None
        if quantization == "none" and None not in types:
            self.widened.update(kind for kind in types if kind and kind not in self._kept)
            if types.isdisjoint(self._kept):
                quantization = "int8"
            elif len(types) > 1:
                tensors = [quantized.to_q8_0(tensor) for tensor in tensors]
        is_mixed = len({tensor.dtype for tensor in tensors}) > 1
        is_requantized = quantization != "none" and any(types)
        return tensors, quantization, quantized.to_floats if is_mixed or is_requantized else None

    def _read(self, name: str, shape: tuple[int, ...]) -> NDArray[Any]:
        tensor = np.ascontiguousarray(self._checkpoint.read(name, shape))
        if tensor.dtype == np.uint8:
            raise SetupError(
                f"{name} in {self._checkpoint.stored.path} is quantized; use the bf16, fp16 or fp32 model"
            )
        kind = quantized.block_type(tensor) or tensor.dtype.name
        self.digests[name] = f"{kind}:{xxhash.xxh3_128_hexdigest(tensor.view(np.uint8).data)}"
        return tensor
