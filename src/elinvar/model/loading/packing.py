"""Weights that are packed from a checkpoint while they load."""

import itertools
from collections.abc import Callable, Sequence, Set
from dataclasses import replace
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from elinvar.backend.base import Backend, Floats, PackedMatrix, Quantization
from elinvar.backend.weights import Widen
from elinvar.checkpoint import quantized
from elinvar.errors import SetupError
from elinvar.model.layers.weights import Part, Weights, piece_name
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
        kept: Set[str],
        shard: Shard,
        on_packed: Callable[[int], None],
        finite: bool = False,
    ) -> None:
        """`packer` is the `Host`'s, and `kept` has the quantized types that are not widened.

        `on_packed` is told the number of weights in each matrix. With `finite`, NaN and infinity are refused.
        """
        super().__init__(quantization)
        self.vectors: dict[str, Floats] = {}
        self.matrices: dict[str, PackedMatrix] = {}
        self.widened: set[str] = set()
        """Quantized types that were not kept as they are."""
        self._checkpoint = checkpoint
        self._backend = backend
        self._on_packed = on_packed
        self._packer = packer
        self._shard = shard
        self._kept = kept
        self._finite = finite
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
        name = parts[0].label
        runs = self._runs(tensors, quantization)
        if len(runs) == 1:
            matrix = self._pack(name, parts, tensors, quantization, gated)
        else:
            pieces = [
                self._pack(piece_name(name, index), parts[run], tensors[run], quantization, gated=False)
                for index, run in enumerate(runs)
            ]
            matrix = PackedMatrix.of_pieces(pieces, gated)
        self.matrices[name] = matrix
        self._checkpoint.stored.release()
        self._on_packed(inputs * sum(part.split.total for part in parts))
        return matrix

    def _runs(self, tensors: list[NDArray[Any]], quantization: Quantization) -> list[slice]:
        """The runs of parts that are packed together. Parts are separated only to keep their own formats."""
        types = {quantized.block_type(tensor) for tensor in tensors}
        if quantization != "none" or types.isdisjoint(quantized.NATIVE & self._kept):
            return [slice(None)]
        cuts = [at for at in range(1, len(tensors)) if not _are_alike(tensors[at - 1], tensors[at])]
        return [slice(start, stop) for start, stop in itertools.pairwise([0, *cuts, len(tensors)])]

    def _pack(
        self,
        name: str,
        parts: Sequence[Part],
        tensors: list[NDArray[Any]],
        quantization: Quantization,
        gated: bool,
    ) -> PackedMatrix:
        tensors, quantization, widen = self._choose_format(tensors, quantization)
        order = None if widen else quantized.input_order(tensors[0])

        def pack(backend: Backend, kept: list[range] | None) -> PackedMatrix:
            matrix = backend.pack(tensors, quantization, gated, kept, widen)
            return matrix if order is None else replace(matrix, input_order=order.astype(np.int32))

        if self._shard.ranks == 1:
            whole = pack(self._packer, None)
            self._record_served(name, whole)
            return self._backend.place(whole)
        # A digest must not depend on the split, so the ranks take turns to pack a whole matrix.
        if next(self._turns) == self._shard.rank:
            self._record_served(name, pack(self._packer, None))
        return pack(self._backend, [part.split.own for part in parts])

    def _choose_format(
        self, tensors: list[NDArray[Any]], quantization: Quantization
    ) -> tuple[list[NDArray[Any]], Quantization, Widen | None]:
        """How one matrix's tensors are to be packed under a recipe."""
        types = {quantized.block_type(tensor) for tensor in tensors}
        # No recipe would make these smaller, and each would lose some of their values.
        if types == {"MXFP4"}:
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
        if self._finite and not quantized.block_type(tensor) and not _is_finite(tensor):
            raise SetupError(f"{name} in {self._checkpoint.stored.path} has values that are not finite")
        if (order := quantized.input_order(tensor)) is not None:
            self.digests[name] += f":{xxhash.xxh3_128_hexdigest(order.astype('<i4').data)}"
        return tensor


def _is_finite(tensor: NDArray[Any]) -> bool:
    """As integers, floats of one sign are ordered by size. NumPy's own test is far slower for 16 bits."""
    signed, unsigned = (np.dtype(f"{kind}{tensor.itemsize}") for kind in "iu")
    infinity, negative_infinity = np.array([np.inf, -np.inf], tensor.dtype).view(unsigned).tolist()
    return bool(tensor.view(signed).max() < infinity and tensor.view(unsigned).max() < negative_infinity)


def _are_alike(first: NDArray[Any], second: NDArray[Any]) -> bool:
    """Whether two parts can be one matrix. Those that reorder their inputs never are, even if they agree,
    so that all of a layer's experts have the same pieces."""
    is_in_order = quantized.input_order(first) is None and quantized.input_order(second) is None
    return is_in_order and first.dtype == second.dtype
