"""How a part asks for its weights, and the precision that each kind of matrix keeps."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from elinvar.backend.base import Floats, PackedMatrix, Quantization
from elinvar.backend.weights import Site
from elinvar.model.layers.linear import Linear
from elinvar.model.parallel import WHOLE, Split


@dataclass(frozen=True)
class Part:
    """The rows that one module gives to a matrix."""

    module: str
    outputs: int
    """The rows that the module has."""
    split: Split
    """Of the rows that are meant."""
    rows: Sequence[int] | None = None
    """Those, in order, unless they are all of them."""

    @property
    def label(self) -> str:
        """The name of a matrix that begins with this part."""
        return f"{self.module}.weight" + (f"[{self.rows[0]}:]" if self.rows else "")

    def select(self, tensor: NDArray[Any]) -> NDArray[Any]:
        """The rows that are meant, of the module's weight or bias."""
        if self.rows is None:
            return tensor
        if isinstance(self.rows, range) and self.rows.step == 1:
            return tensor[self.rows.start : self.rows.stop]
        return tensor.take(self.rows, axis=0)


def piece_name(matrix: str, index: int) -> str:
    return f"{matrix}#{index}"


class Weights(ABC):
    """A source of weights. Tensors go by Llama's names, and every shape is checked."""

    def __init__(self, quantization: Quantization) -> None:
        self.quantization = quantization
        self.digests: dict[str, str] = {}
        """Of the original values of whole tensors: at least those that were asked for."""
        self.served: dict[str, str] = {}
        """The format and digest of vectors and whole packed matrices, from the bytes in memory."""
        self.served_bytes: dict[str, int] = {}
        self.parts: list[Part] = []
        """Of all its matrices. Each one's index is its id as a `Site`."""

    @abstractmethod
    def close(self) -> None:
        """Lets go of the model's files. What was loaded does not depend on them."""

    @abstractmethod
    def floats(self, name: str, shape: tuple[int, ...]) -> Floats:
        """A small tensor, whole."""

    @abstractmethod
    def matrix(
        self, parts: Sequence[Part], inputs: int, quantization: Quantization, gated: bool
    ) -> PackedMatrix:
        """Stacks the parts, of which only the own rows are kept."""

    def vector(self, name: str, size: int) -> Floats:
        return self.floats(name, (size,))

    def linear(
        self,
        modules: Mapping[str, Split],
        inputs: int,
        bias: bool = False,
        gated: bool = False,
        min_bits: int = 4,
    ) -> Linear:
        """Fuses modules that read the same input."""
        parts = [Part(module, rows.total, rows) for module, rows in modules.items()]
        return self.stacked(parts, inputs, bias, gated, min_bits)

    def stacked(
        self, parts: Sequence[Part], inputs: int, bias: bool = False, gated: bool = False, min_bits: int = 4
    ) -> Linear:
        """Fuses any rows of modules that read the same input. Above 8 `min_bits`, nothing is quantized."""
        sites = [Site(site, len(part.split.own)) for site, part in enumerate(parts, len(self.parts))]
        self.parts += parts
        matrix = self.matrix(parts, inputs, self._with_at_least(min_bits), gated).with_sites(sites)
        if not bias:
            return Linear(matrix)
        biases = [
            part.select(self.vector(f"{part.module}.bias", part.outputs))[part.split.own] for part in parts
        ]
        return Linear(matrix, np.concatenate(biases))

    def table(self, name: str, rows: Split, inputs: int) -> PackedMatrix:
        """An embedding table or `lm_head`. It keeps 8 bits, as its errors reach the logits undamped."""
        return self.linear({name.removesuffix(".weight"): rows}, inputs, min_bits=8).matrix

    def unquantized(self, name: str, outputs: int, inputs: int) -> PackedMatrix:
        """A small matrix that much depends on, such as a router. Every rank has all of it."""
        return self.linear({name.removesuffix(".weight"): WHOLE.split(outputs)}, inputs, min_bits=16).matrix

    def _record_served(self, name: str, served: Floats | PackedMatrix) -> None:
        format = served.format if isinstance(served, PackedMatrix) else "f32"
        self.served[name] = f"{format}:{xxhash.xxh3_128_hexdigest(served.data)}"
        self.served_bytes[name] = served.data.nbytes
        if isinstance(served, PackedMatrix) and served.input_order is not None:
            self.served[name] += f":{xxhash.xxh3_128_hexdigest(served.input_order.data)}"

    def _with_at_least(self, bits: int) -> Quantization:
        if bits > 8:
            return "none"
        return "int8" if self.quantization == "int4" and bits > 4 else self.quantization
