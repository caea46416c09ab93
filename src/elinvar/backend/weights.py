"""Weights as the back ends take them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Final, Literal, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

Quantization: TypeAlias = Literal["none", "int8", "int4"]
Floats: TypeAlias = NDArray[np.float32]
Widen: TypeAlias = Callable[[NDArray[Any]], Floats]
"""Turns any run of a stored tensor's rows into floats."""

PANEL: Final = 64
"""Outputs that are stored together. In a gated matrix they are 32 gates, then the values that those gate."""

PIECES: Final = "pieces"
"""Stands for the format of a matrix that has several."""


class Site(NamedTuple):
    """Outputs of a matrix that come from one module, and that an adapter may add to."""

    id: int
    outputs: int


class Factors(NamedTuple):
    """An adapter's part at one site, `scale * b @ a`. Both matrices are float32, or both bfloat16."""

    a: NDArray[Any]
    """[rank, inputs]"""
    b: NDArray[Any]
    """[outputs, rank]"""
    scale: float


@dataclass(frozen=True, eq=False)
class PackedMatrix:
    """A weight matrix, `[outputs, inputs]`, in the layout that the back end's kernels read."""

    data: Any
    """On the CPU, bytes, which are also what a converted model stores."""
    format: str
    """The name of a weight format in csrc/formats/."""
    outputs: int
    inputs: int
    gated: bool = False
    """Holds `outputs` gates and the `outputs` values that they gate."""
    input_order: NDArray[np.int32] | None = None
    """For each column, the input that it multiplies, unless they are in order."""
    pieces: Sequence["PackedMatrix"] = ()
    """If its rows differ in format, these hold them, and it has no data. Gated, they are gates and values."""
    sites: Sequence[Site] = ()
    """In the order of their outputs; gated, the gates' and the values'."""

    @classmethod
    def of_pieces(cls, pieces: Sequence["PackedMatrix"], gated: bool) -> Self:
        outputs = pieces[0].outputs if gated else sum(piece.outputs for piece in pieces)
        return cls(None, PIECES, outputs, pieces[0].inputs, gated, pieces=pieces)

    def with_sites(self, sites: Sequence[Site]) -> Self:
        """A matrix in pieces hands each piece its own."""
        left = list(sites)
        pieces = []
        for piece in self.pieces:
            own: list[Site] = []
            while left and sum(site.outputs for site in own) < piece.outputs:
                own.append(left.pop(0))
            pieces.append(piece.with_sites(own))
        return replace(self, pieces=tuple(pieces), sites=tuple(left))


def whole_panels(size: int) -> int:
    """Rounds up to a multiple of 64."""
    return size + -size % PANEL


def stored_outputs(outputs: int, gated: bool) -> int:
    """The number of rows that a packed matrix stores."""
    return whole_panels(2 * outputs) if gated else outputs


def stored_bias(bias: Floats, matrix: PackedMatrix) -> Floats:
    """Puts a bias in the order of the matrix's stored rows. A gated one is the gates', then the values'."""
    if not matrix.gated:
        return bias
    run = PANEL // 2
    halves = np.pad(bias.reshape(2, -1), ((0, 0), (0, -matrix.outputs % run)))  # [2, whole runs]
    return halves.reshape(2, -1, run).swapaxes(0, 1).ravel()
