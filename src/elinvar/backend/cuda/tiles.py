"""The tile of a matrix product. It depends on the matrix alone, and never on the batch."""

import math
from typing import NamedTuple

from elinvar.backend.base import PackedMatrix
from elinvar.backend.cuda.formats import FORMATS
from elinvar.backend.weights import stored_outputs, whole_panels


class Tile(NamedTuple):
    rows: int
    outputs: int
    step: int
    """Inputs in one turn of the loop."""
    warps: int
    stages: int
    """Turns whose loads are in flight."""


def choose_tile(matrix: PackedMatrix, has_experts: bool) -> Tile:
    if matrix.format == "f32":
        tile = Tile(32, 64, 32, 4, 3)
    elif FORMATS[matrix.format].floats:
        tile = Tile(64, 64, 64, 4, 6)
    else:
        tile = Tile(32, 64, 128, 4, 4)
    return fit(tile, matrix)


def fit(tile: Tile, matrix: PackedMatrix) -> Tile:
    """Shrinks a tile until it divides the matrix."""
    stored = whole_panels(stored_outputs(matrix.outputs, matrix.gated))
    return tile._replace(
        outputs=math.gcd(tile.outputs, stored), step=math.gcd(tile.step, whole_panels(matrix.inputs))
    )
