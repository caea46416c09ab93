"""The tile of a matrix product. It depends on the matrix alone, and never on the batch."""

import math
from typing import NamedTuple

from elinvar.backend.base import PackedMatrix
from elinvar.backend.cuda import launching
from elinvar.backend.cuda.formats import FORMATS
from elinvar.backend.weights import stored_outputs, whole_panels

_NARROW_OUTPUTS = 8192


class Tile(NamedTuple):
    rows: int
    outputs: int
    step: int
    """Inputs in one turn of the loop."""
    warps: int
    stages: int
    """Turns whose loads are in flight."""


def has_descriptors(matrix: PackedMatrix, has_experts: bool) -> bool:
    """Whether the product is `multiply_blocks`. Experts gather their rows, which the copy engine cannot."""
    return launching.IS_HOPPER and matrix.format in ("bf16", "f16") and not has_experts


def choose_tile(matrix: PackedMatrix, has_experts: bool) -> Tile:
    """Larger tiles multiply faster, but one stream needs enough of them to keep every multiprocessor reading.

    Each takes at most 99 KiB of shared memory, so that one fits any chip, and two fit Hopper.
    """
    is_wide = stored_outputs(matrix.outputs, matrix.gated) > _NARROW_OUTPUTS
    if has_descriptors(matrix, has_experts):
        tile = Tile(128, 128, 64, 4, 3) if is_wide else Tile(128, 64, 64, 4, 4)
    elif matrix.format == "f32":
        tile = Tile(32, 64, 32, 4, 3)
    elif FORMATS[matrix.format].floats:
        tile = Tile(64, 128, 64, 4, 4) if is_wide else Tile(64, 64, 64, 4, 6)
    else:
        tile = Tile(32, 64, 128, 4, 4)
    return fit(tile, matrix)


def fit(tile: Tile, matrix: PackedMatrix) -> Tile:
    """Shrinks a tile until it divides the matrix."""
    stored = whole_panels(stored_outputs(matrix.outputs, matrix.gated))
    return tile._replace(
        outputs=math.gcd(tile.outputs, stored), step=math.gcd(tile.step, whole_panels(matrix.inputs))
    )
