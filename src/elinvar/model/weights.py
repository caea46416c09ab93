"""How a family asks for its weights, and the source that packs them from a checkpoint."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from elinvar.backend.base import Backend, Floats, PackedMatrix, Quantization
from elinvar.checkpoint.tensors import Checkpoint
from elinvar.errors import SetupError
from elinvar.model.decoder import Linear
from elinvar.model.shard import Split


class Weights(ABC):
    """Tensors go by their names in the checkpoint, and every shape is checked."""

    quantization: Quantization
    digests: dict[str, str]
    """Of the original values of whole tensors: at least those that were asked for."""

    @abstractmethod
    def __contains__(self, name: str) -> bool: ...

    @abstractmethod
    def vector(self, name: str, size: int) -> Floats: ...

    @abstractmethod
    def matrix(
        self, parts: Mapping[str, Split], inputs: int, quantization: Quantization, gated: bool
    ) -> PackedMatrix:
        """Stacks the named tensors, of which only the own rows are kept."""

    def linear(
        self, parts: Mapping[str, Split], inputs: int, bias: bool = False, gated: bool = False
    ) -> Linear:
        """Fuses modules that read the same input."""
        matrix = self.matrix(
            {f"{name}.weight": rows for name, rows in parts.items()}, inputs, self.quantization, gated
        )
        if not bias:
            return Linear(matrix)
        return Linear(
            matrix,
            np.concatenate(
                [self.vector(f"{name}.bias", rows.total)[rows.own] for name, rows in parts.items()]
            ),
        )

    def table(self, name: str, rows: Split, inputs: int) -> PackedMatrix:
        """An embedding table or output head. Errors in these reach the logits undamped, so they
        keep at least 8 bits."""
        return self.matrix(
            {name: rows}, inputs, "none" if self.quantization == "none" else "int8", gated=False
        )


class CheckpointWeights(Weights):
    """Packs one matrix at a time, so the checkpoint is never in memory beside its packed copy."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        backend: Backend,
        quantization: Quantization,
        on_packed: Callable[[int], None],
    ) -> None:
        self.quantization = quantization
        self.vectors: dict[str, Floats] = {}
        self.matrices: dict[str, PackedMatrix] = {}
        self._checkpoint = checkpoint
        self._backend = backend
        self._on_packed = on_packed
        self.digests = {}

    def __contains__(self, name: str) -> bool:
        return name in self._checkpoint

    def vector(self, name: str, size: int) -> Floats:
        self.vectors[name] = self._read(name, (size,)).astype(np.float32)
        return self.vectors[name]

    def matrix(
        self, parts: Mapping[str, Split], inputs: int, quantization: Quantization, gated: bool
    ) -> PackedMatrix:
        tensors = [self._read(name, (rows.total, inputs)) for name, rows in parts.items()]
        if len({tensor.dtype for tensor in tensors}) > 1:
            tensors = [tensor.astype(np.float32) for tensor in tensors]
        matrix = self.matrices[next(iter(parts))] = self._backend.pack(
            tensors, quantization, gated, [rows.own for rows in parts.values()]
        )
        self._checkpoint.release()
        self._on_packed(sum(tensor.size for tensor in tensors))
        return matrix

    def _read(self, name: str, shape: tuple[int, ...]) -> NDArray[Any]:
        tensor = self._checkpoint.tensor(name)
        if tensor.dtype == np.uint8:
            raise SetupError(
                f"{name} in {self._checkpoint.path} is quantized; use the bf16, fp16 or fp32 model"
            )
        if tensor.shape != shape:
            raise SetupError(
                f"{name} in {self._checkpoint.path} has shape {tensor.shape}, but config.json implies {shape}"
            )
        self.digests[name] = f"{tensor.dtype.name}:{xxhash.xxh3_128_hexdigest(tensor.view(np.uint8).data)}"
        return tensor
