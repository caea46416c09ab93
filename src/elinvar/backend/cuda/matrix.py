"""Weights on the device. The CPU back end quantizes them, so both have the same values."""

from typing import Any, NamedTuple

import numpy as np
import torch

from elinvar.backend.base import PackedMatrix
from elinvar.backend.cpu import _kernels
from elinvar.backend.cpu.panels import stored_outputs

_PANEL = _GROUP = 64
_FLOATS = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


class Matrix(NamedTuple):
    """Outputs and inputs are padded to multiples of 64, and gates and values take turns in runs of 32."""

    weights: Any
    """[output][input]. With nibbles, a group's first 32 inputs are the low ones of its 32 bytes."""
    scales: Any = None
    """For int8 [output], and for the other integer formats [run of inputs][output]."""
    balance: Any = None
    """For int4, each input's scale."""


def padded(size: int) -> int:
    return size + -size % _PANEL


def upload(matrix: PackedMatrix, device: Any) -> Matrix:
    """Undoes the layout of csrc/formats.h."""
    format, stored = matrix.format, stored_outputs(matrix.outputs, matrix.gated)
    if len(matrix.data) != _kernels.matrix_bytes(_kernels.WeightFormat[format], stored, matrix.inputs):
        raise ValueError("the packed data does not have the size of its matrix")
    data = torch.from_numpy(np.require(matrix.data, requirements="W")).to(device)
    outputs, inputs = padded(stored), padded(matrix.inputs)
    panels, groups = outputs // _PANEL, inputs // _GROUP

    def by_output(items: Any, run: int) -> Any:
        return items.reshape(panels, -1, _PANEL, run).transpose(1, 2).reshape(outputs, -1).contiguous()

    if format in _FLOATS:
        return Matrix(by_output(data.view(_FLOATS[format]), 2 if format == "bf16" else 1))
    if format == "int8":
        tiles, scales = data.view(panels, -1).split([_PANEL * inputs, 4 * _PANEL], 1)
        return Matrix(
            (by_output(tiles, 4) ^ 128).view(torch.int8), scales.flatten().clone().view(torch.float32)
        )

    data, balance = (
        (data[: -4 * inputs], data[-4 * inputs :].clone().view(torch.float32))
        if format == "int4"
        else (data, None)
    )
    tiles, size = data.view(panels, groups, -1), _PANEL * _GROUP // (1 if format == "q8_0" else 2)
    scales = tiles[..., size:].contiguous().view(torch.bfloat16 if format == "int4" else torch.float16)
    scales = scales.view(panels, -1, _PANEL).transpose(0, 1).reshape(-1, outputs).contiguous()
    words = by_output(tiles[..., :size], 4)
    if format == "q8_0":
        return Matrix((words ^ 128).view(torch.int8), scales)
    words = words.view(outputs, -1, 4)
    low, high = torch.cat([words & 15, words >> 4], 2).view(outputs, groups, 2, -1).unbind(2)
    return Matrix((low | high << 4).view(outputs, -1), scales, balance)
