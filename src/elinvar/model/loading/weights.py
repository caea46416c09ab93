"""How the decoder asks for its weights, and the source that packs them from a checkpoint."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from elinvar.backend.base import Backend, Floats, PackedMatrix, Quantization
from elinvar.checkpoint import quantized
from elinvar.errors import SetupError
from elinvar.model.layers import Linear
from elinvar.model.names import NamedTensors
from elinvar.model.parallel import WHOLE, Split


class Weights(ABC):
    """Tensors go by Llama's names, and every shape is checked."""

    quantization: Quantization
    digests: dict[str, str]
    """Of the original values of whole tensors: at least those that were asked for."""

    @abstractmethod
    def vector(self, name: str, size: int) -> Floats: ...

    @abstractmethod
    def matrix(
        self, parts: Mapping[str, Split], inputs: int, quantization: Quantization, gated: bool
    ) -> PackedMatrix:
        """Stacks the named tensors, of which only the own rows are kept."""

    def linear(
        self,
        parts: Mapping[str, Split],
        inputs: int,
        bias: bool = False,
        gated: bool = False,
        delicate: bool = False,
    ) -> Linear:
        """Fuses modules that read the same input. A `delicate` one keeps at least 8 bits."""
        quantization = self._at_least_int8 if delicate else self.quantization
        matrix = self.matrix(
            {f"{name}.weight": rows for name, rows in parts.items()}, inputs, quantization, gated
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
        return self.matrix({name: rows}, inputs, self._at_least_int8, gated=False)

    def unquantized(self, name: str, outputs: int, inputs: int) -> PackedMatrix:
        """A small matrix that much depends on. Every rank has all of it."""
        return self.matrix({name: WHOLE.split(outputs)}, inputs, "none", gated=False)

    @property
    def _at_least_int8(self) -> Quantization:
        return "none" if self.quantization == "none" else "int8"


class CheckpointWeights(Weights):
    """Packs one matrix at a time, so the checkpoint is never in memory beside its packed copy."""

    def __init__(
        self,
        checkpoint: NamedTensors,
        backend: Backend,
        quantization: Quantization,
        on_packed: Callable[[int], None],
    ) -> None:
        self.quantization = quantization
        self.vectors: dict[str, Floats] = {}
        self.matrices: dict[str, PackedMatrix] = {}
        self.widened: set[str] = set()
        """GGUF types that could not be kept as they are."""
        self._checkpoint = checkpoint
        self._backend = backend
        self._on_packed = on_packed
        self.digests = {}

    def vector(self, name: str, size: int) -> Floats:
        self.vectors[name] = quantized.to_floats(self._read(name, (size,)))
        return self.vectors[name]

    def matrix(
        self, parts: Mapping[str, Split], inputs: int, quantization: Quantization, gated: bool
    ) -> PackedMatrix:
        tensors = [self._read(name, (rows.total, inputs)) for name, rows in parts.items()]
        types = {quantized.block_type(tensor) for tensor in tensors}
        if quantization == "none" and None not in types:
            self.widened.update(name for name in types if name and name not in quantized.KEPT)
            if types.isdisjoint(quantized.KEPT):
                quantization = "int8"
            elif len(types) > 1:
                tensors = [quantized.to_q8_0(tensor) for tensor in tensors]
        if len({tensor.dtype for tensor in tensors}) > 1 or (quantization != "none" and any(types)):
            tensors = [quantized.to_floats(tensor) for tensor in tensors]
        matrix = self.matrices[next(iter(parts))] = self._backend.pack(
            tensors, quantization, gated, [rows.own for rows in parts.values()]
        )
        self._checkpoint.stored.release()
        self._on_packed(inputs * sum(rows.total for rows in parts.values()))
        return matrix

    def _read(self, name: str, shape: tuple[int, ...]) -> NDArray[Any]:
        tensor = np.ascontiguousarray(self._checkpoint.read(name, shape))
        if tensor.dtype == np.uint8:
            raise SetupError(
                f"{name} in {self._checkpoint.stored.path} is quantized; use the bf16, fp16 or fp32 model"
            )
        kind = quantized.block_type(tensor) or tensor.dtype.name
        self.digests[name] = f"{kind}:{xxhash.xxh3_128_hexdigest(tensor.view(np.uint8).data)}"
        return tensor
