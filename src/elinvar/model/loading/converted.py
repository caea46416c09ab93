"""Weights that were packed once and stored. docs/formats.md describes the file."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import cast, get_args

import numpy as np
from numpy.typing import NDArray

from elinvar.backend.base import Backend, Floats, PackedMatrix, Quantization
from elinvar.backend.weights import PIECES
from elinvar.checkpoint import quantized
from elinvar.checkpoint.tensors import TensorFile, write_aligned
from elinvar.errors import SetupError
from elinvar.model.layers.weights import Part, Weights, piece_name
from elinvar.model.loading.host import Host
from elinvar.model.loading.packing import CheckpointWeights

FORMAT_VERSION = 3
_ADDED_IN = {"mxfp4": 2} | dict.fromkeys([PIECES, *(kind.lower() for kind in quantized.NATIVE)], 3)
"""The version that first had a weight format, if it is not 1."""
_ORDER = ".input_order"


def save(weights: CheckpointWeights, path: Path) -> None:
    packed = dict(weights.matrices)
    for name, matrix in weights.matrices.items():
        packed |= {piece_name(name, index): piece for index, piece in enumerate(matrix.pieces)}
    orders = {name + _ORDER: m.input_order for name, m in packed.items() if m.input_order is not None}
    # Matrices are whole cache lines, so they go first and all stay aligned.
    tensors = {name: matrix.data for name, matrix in packed.items() if not matrix.pieces}
    tensors |= {name: vector.ravel().view(np.uint8) for name, vector in (weights.vectors | orders).items()}
    matrices = {name: [m.format, m.outputs, m.inputs] for name, m in packed.items()}
    # A file gets the lowest version that can hold it, so that earlier releases open what they can run.
    version = 3 if orders else max(_ADDED_IN.get(matrix.format, 1) for matrix in packed.values())
    metadata = {
        "elinvar_format": str(version),
        "quantization": weights.quantization,
        "source_digests": json.dumps(weights.digests),
        "matrices": json.dumps(matrices),
    }
    write_aligned(path, tensors, metadata)


class ConvertedWeights(Weights):
    """Copies what it is asked for out of the file, in the formats that the file records.

    A mapping would be quicker, but would follow the file's later changes, even a private one.
    """

    def __init__(self, path: Path, backend: Backend, host: Host) -> None:
        self._backend = backend
        self._allocate = host.allocate
        self._file = TensorFile(path)
        metadata = self._file.metadata
        version = metadata.get("elinvar_format")
        if version not in [str(known) for known in range(1, FORMAT_VERSION + 1)]:
            raise SetupError(
                f"{path} has format version {version}, and this release reads 1 to {FORMAT_VERSION}; "
                "upgrade Elinvar"
            )
        try:
            self._matrices = dict(json.loads(metadata["matrices"]))
            digests = dict(json.loads(metadata["source_digests"]))
        except (KeyError, TypeError, ValueError) as error:
            raise SetupError(f"{path} has a damaged header; convert the model again") from error
        if metadata.get("quantization") not in get_args(Quantization):
            raise SetupError(f"{path} has an unknown quantization; convert the model again")
        super().__init__(cast(Quantization, metadata["quantization"]))
        self.digests = digests
        self.size = self._file.size

    def close(self) -> None:
        del self._file, self._allocate

    def floats(self, name: str, shape: tuple[int, ...]) -> Floats:
        data = self._file.read(name, self._allocate)
        if data.shape != (4 * math.prod(shape),):
            raise self._mismatch(name)
        vector = data.view(np.float32).reshape(shape)
        self._record_served(name, vector)
        return vector

    def matrix(
        self, parts: Sequence[Part], inputs: int, quantization: Quantization, gated: bool
    ) -> PackedMatrix:
        name = parts[0].label
        if not parts[0].split.is_whole:
            raise SetupError(
                "--tensor-parallel-size needs the original model; a converted one cannot be split that way"
            )
        outputs = parts[0].split.total if gated else sum(part.split.total for part in parts)
        is_in_pieces = self._matrices.get(name) == [PIECES, outputs, inputs]
        if not is_in_pieces:
            matrix = self._read_matrix(name, gated)
        else:
            names = [piece_name(name, index) for index in range(len(parts))]
            pieces = [self._read_matrix(each, gated=False) for each in names if each in self._matrices]
            if len(pieces) < 2:
                raise self._mismatch(name)
            matrix = PackedMatrix.of_pieces(pieces, gated)
        if (matrix.outputs, matrix.inputs) != (outputs, inputs):
            raise self._mismatch(name)
        return matrix

    def _read_matrix(self, name: str, gated: bool) -> PackedMatrix:
        match self._matrices.get(name):
            case [str(stored), int(outputs), int(inputs)]:
                data = self._file.read(name, self._allocate)
                matrix = PackedMatrix(data, stored, outputs, inputs, gated, self._read_order(name, inputs))
                self._record_served(name, matrix)
                return self._backend.place(matrix)
        raise self._mismatch(name)

    def _read_order(self, name: str, inputs: int) -> NDArray[np.int32] | None:
        if name + _ORDER not in self._file.entries:
            return None
        data = self._file.read(name + _ORDER, self._allocate)
        if data.shape != (4 * inputs,):
            raise self._mismatch(name)
        return data.view(np.int32)

    def _mismatch(self, name: str) -> SetupError:
        return SetupError(f"{name} in {self._file.path} does not fit config.json; convert the model again")
