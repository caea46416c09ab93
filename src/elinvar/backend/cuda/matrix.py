"""Weights on the device. The CPU back end quantizes them, so both have the same values."""

from typing import Any, NamedTuple

import numpy as np
import torch

from elinvar.backend.base import PackedMatrix
from elinvar.backend.cpu import _kernels
from elinvar.backend.cuda.formats import FORMATS
from elinvar.backend.weights import PANEL, stored_outputs, whole_panels
from elinvar.errors import SetupError

_GROUP = 64
"""Inputs in a tile."""


class Matrix(NamedTuple):
    """Outputs and inputs are padded to multiples of 64, and gates and values alternate in runs of 32."""

    weights: Any
    """`[outputs, inputs]`. With nibbles, a group's first 32 inputs are the low ones of its 32 bytes."""
    scales: Any = None
    """In an integer format: `[outputs]` with channel scales, or else `[runs of inputs, outputs]`."""
    input_scales: Any = None
    """`[inputs]`"""


def upload(matrix: PackedMatrix, device: Any) -> Matrix:
    """Copies a matrix to the device, and undoes the layout of csrc/formats/weight_format.h."""
    if matrix.format not in FORMATS:
        raise SetupError(f"the CUDA back end has no weight format {matrix.format}; use --device cpu")
    format = FORMATS[matrix.format]
    stored = stored_outputs(matrix.outputs, matrix.gated)
    if len(matrix.data) != _kernels.matrix_bytes(matrix.format, stored, matrix.inputs):
        raise SetupError("the packed data does not have the size of its matrix; convert the model again")
    data = torch.from_numpy(np.require(matrix.data, requirements="W")).to(device)
    panels = whole_panels(stored) // PANEL
    inputs = whole_panels(matrix.inputs)
    if format.floats:
        return Matrix(_by_output(data.view(format.floats), panels, format.float_run))

    scales = input_scales = None
    if format.input_scales:
        input_scales = data[-4 * inputs :].clone().view(torch.float32)
        data = data[: -4 * inputs]
    data = data.view(panels, -1)
    if format.channel_scales:
        scales = data[:, -4 * PANEL :].flatten().clone().view(torch.float32)
        data = data[:, : -4 * PANEL]

    tiles = data.unflatten(1, (inputs // _GROUP, -1))  # [panels, groups, bytes]
    value_bytes = PANEL * _GROUP // 2 if format.levels else PANEL * _GROUP
    if format.tile_scales:
        by_panel = tiles[..., value_bytes:].contiguous().view(format.tile_scales).view(panels, -1, PANEL)
        scales = by_panel.transpose(0, 1).reshape(-1, panels * PANEL).contiguous()
    if format.tile_scales == torch.uint8:
        scales = _halved_powers(scales)
    values = _by_output(tiles[..., :value_bytes], panels, 4)
    weights = _regroup_nibbles(values) if format.levels else (values ^ 128).view(torch.int8)
    return Matrix(weights, scales, input_scales)


def _by_output(items: Any, panels: int, run: int) -> Any:
    """From `[panels, runs, 64 outputs, run]` to `[outputs, runs * run]`."""
    return items.reshape(panels, -1, PANEL, run).transpose(1, 2).reshape(panels * PANEL, -1).contiguous()


def _regroup_nibbles(values: Any) -> Any:
    """The CPU pairs each input with the one 4 later, and the GPU with the one 32 later."""
    outputs = len(values)
    words = values.view(outputs, -1, 4)
    nibbles = torch.cat([words & 15, words >> 4], 2)  # [outputs, inputs / 8, 8]
    low, high = nibbles.view(outputs, -1, 2, _GROUP // 2).unbind(2)
    return (low | high << 4).view(outputs, -1)


def _halved_powers(exponents: Any) -> Any:
    """MXFP4's scales for its doubled levels, which bf16 holds exactly. Its NaN becomes infinity."""
    powers = (exponents.to(torch.int16) << 7).view(torch.bfloat16)
    return (powers / 2).clamp(min=2.0**-128)
