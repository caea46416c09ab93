"""How a part asks for its weights, and the precision that each kind of matrix keeps."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import numpy as np
import xxhash

from elinvar.backend.base import Floats, PackedMatrix, Quantization
from elinvar.model.layers.linear import Linear
from elinvar.model.parallel import WHOLE, Split


class Weights(ABC):
    """A source of weights. Tensors go by Llama's names, and every shape is checked."""

    def __init__(self, quantization: Quantization) -> None:
        self.quantization = quantization
        self.digests: dict[str, str] = {}
        """Of the original values of whole tensors: at least those that were asked for."""
        self.served: dict[str, str] = {}
        """The format and digest of vectors and whole packed matrices, from the bytes in memory."""

    @abstractmethod
    def close(self) -> None:
        """Lets go of the model's files. What was loaded does not depend on them."""

    @abstractmethod
    def vector(self, name: str, size: int) -> Floats: ...

    @abstractmethod
    def matrix(
        self, parts: Mapping[str, Split], inputs: int, quantization: Quantization, gated: bool
    ) -> PackedMatrix:
        """Stacks the named `[outputs, inputs]` tensors, of which only the own rows are kept."""

    def linear(
        self,
        modules: Mapping[str, Split],
        inputs: int,
        bias: bool = False,
        gated: bool = False,
        min_bits: int = 4,
    ) -> Linear:
        """Fuses modules that read the same input."""
        parts = {f"{module}.weight": rows for module, rows in modules.items()}
        matrix = self.matrix(parts, inputs, self._with_at_least(min_bits), gated)
        if not bias:
            return Linear(matrix)
        biases = [self.vector(f"{module}.bias", rows.total)[rows.own] for module, rows in modules.items()]
        return Linear(matrix, np.concatenate(biases))

    def table(self, name: str, rows: Split, inputs: int) -> PackedMatrix:
        """An embedding table or `lm_head`. It keeps 8 bits, as its errors reach the logits undamped."""
        return self.matrix({name: rows}, inputs, self._with_at_least(8), gated=False)

    def unquantized(self, name: str, outputs: int, inputs: int) -> PackedMatrix:
        """A small matrix that much depends on, such as a router. Every rank has all of it."""
        return self.matrix({name: WHOLE.split(outputs)}, inputs, "none", gated=False)

    def _record_served(self, name: str, served: Floats | PackedMatrix) -> None:
        format = served.format if isinstance(served, PackedMatrix) else "f32"
        self.served[name] = f"{format}:{xxhash.xxh3_128_hexdigest(served.data)}"

    def _with_at_least(self, bits: int) -> Quantization:
        return "int8" if self.quantization == "int4" and bits > 4 else self.quantization
