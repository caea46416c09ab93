"""The order of a packed matrix's rows."""

import numpy as np

from elinvar.backend.base import Floats, PackedMatrix
from elinvar.backend.cpu import _kernels


def stored_outputs(outputs: int, gated: bool) -> int:
    """Rows of a packed matrix: a gated one has whole panels, half gates and half values."""
    return 2 * outputs + -2 * outputs % _kernels.PANEL if gated else outputs


def stored_bias(bias: Floats, matrix: PackedMatrix) -> Floats:
    if not matrix.gated:
        return bias
    run = _kernels.PANEL // 2
    halves = np.pad(bias.reshape(2, -1), ((0, 0), (0, -matrix.outputs % run)))
    return halves.reshape(2, -1, run).swapaxes(0, 1).ravel()
