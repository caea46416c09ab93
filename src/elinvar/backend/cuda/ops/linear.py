"""Operations on weight matrices, as launches of kernels/inputs.py and kernels/linear.py."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from triton.tools.tensor_descriptor import TensorDescriptor

from elinvar.backend.base import Activation, Floats, PackedMatrix
from elinvar.backend.cuda import launching, tiles
from elinvar.backend.cuda.formats import FORMATS
from elinvar.backend.cuda.kernels import inputs
from elinvar.backend.cuda.kernels import linear as kernels
from elinvar.backend.cuda.launching import cdiv
from elinvar.backend.cuda.ops.experts import group_by_expert, route_sizes
from elinvar.backend.cuda.step import Step, Tensor, data_of, operation

_INTEGER_REGISTERS = 128
"""For each thread of an integer product. Given no limit, the assembler spills to keep to a lower one."""


@operation
def embed(
    step: Step, table: PackedMatrix, scale: float, positions: PackedMatrix | None, first_position: int = 0
) -> Tensor:
    addend = _look_up(step, step.lists.positions, first_position, positions, 1.0, None) if positions else None
    return _look_up(step, step.lists.tokens, 0, table, scale, addend)


@operation
def linear(
    step: Step,
    x: Tensor,
    routes: Tensor | None,
    residual: Tensor | None,
    matrices: Sequence[PackedMatrix],
    gated: bool,
    bias: Floats | None,
    expert_biases: Floats | None,
    activation: Activation,
    limit: float | None = None,
    alpha: float | None = None,
    result_dtype: Any = torch.float32,
) -> Tensor:
    first = matrices[0]
    format = FORMATS[first.format]
    weights, scales, _ = first.data
    tile = tiles.choose_tile(first, routes is not None)
    tokens = routes.count if routes else x.count
    out = step.empty(tokens * route_sizes(routes)["TOP_K"], first.outputs, result_dtype)
    if not tokens:
        return out
    offsets = step.constants.derive(matrices, _expert_offsets) if routes else None
    rounded, x_scales = _round_inputs(x, first, routes, offsets, out.count)
    columns = len(weights) // tile.outputs
    finish = (step.constants(expert_biases if routes else bias), data_of(residual), out.data, tokens)
    constants = {
        "STORED": len(weights),
        "INPUTS": x.stride,
        "STRIDE": out.stride,
        "GATED": gated,
        "ACTIVATION": activation,
        "LIMIT": limit,
        "ALPHA": alpha,
        "ROWS": tile.rows,
        "OUTPUTS": tile.outputs,
        "STEP": tile.step,
        "STAGES": tile.stages,
        "num_warps": tile.warps,
        "num_stages": tile.stages,
    }
    if tiles.has_descriptors(first, routes is not None):
        launching.launch(
            kernels.multiply_blocks,
            (cdiv(tokens, tile.rows) * columns,),
            TensorDescriptor.from_tensor(rounded, [tile.rows, tile.step]),
            TensorDescriptor.from_tensor(rounded, [kernels.STRIP.value, tile.step]),
            TensorDescriptor.from_tensor(weights, [tile.outputs, tile.step]),
            weights,
            *finish,
            **constants,
        )
        return out

    if routes:
        order, counts = _grouped(step, routes, len(matrices))
        # Each expert that has rows may have one tile that is not full.
        row_tiles = min(len(matrices), out.count) + out.count // tile.rows
    else:
        order = counts = None
        row_tiles = cdiv(tokens, tile.rows)
    launching.launch(
        kernels.multiply,
        (row_tiles * columns,),
        rounded,
        x_scales,
        weights,
        scales,
        order,
        counts,
        offsets,
        *finish,
        EXPERTS=len(matrices),
        READERS=out.count // len(rounded),
        LEVELS=format.levels,
        CHANNEL_SCALES=format.channel_scales,
        SCALE_RUN=format.scale_run,
        maxnreg=None if format.floats else _INTEGER_REGISTERS,
        **constants,
    )
    return out


def _look_up(
    step: Step, ids: Any, first: int, table: PackedMatrix, scale: float, addend: Tensor | None
) -> Tensor:
    format = FORMATS[table.format]
    weights, scales, input_scales = table.data
    if input_scales is not None:
        raise ValueError(f"the CUDA back end cannot look rows up in a table of {table.format}")
    out = step.empty(step.shape.rows, table.inputs)
    launching.launch(
        inputs.embed,
        (out.count, cdiv(out.stride, inputs.RUN.value)),
        ids,
        weights,
        scales,
        data_of(addend),
        out.data,
        scale,
        len(weights),
        FIRST=first,
        INPUTS=out.stride,
        LEVELS=format.levels,
        CHANNEL_SCALES=format.channel_scales,
        SCALE_RUN=format.scale_run,
        ROTATED=format.rotated,
    )
    return out


def _round_inputs(
    x: Tensor, matrix: PackedMatrix, routes: Tensor | None, offsets: Any, results: int
) -> tuple[Any, Any]:
    """The inputs in the type that the weights multiply, and for int8 their scales.

    A token's row is rounded once for all of its experts, unless each has input scales of its own.
    """
    format = FORMATS[matrix.format]
    if x.data.dtype == format.floats and x.width == x.stride:
        return x.data, None
    weights, scales, input_scales = matrix.data
    count = results if format.input_scales else x.count
    rounded = weights.new_empty((count, x.stride), dtype=format.floats or torch.int8)
    x_scales = None if scales is None else x.data.new_empty((count, x.stride // format.scale_run))
    launching.launch(
        inputs.round_inputs,
        (count, cdiv(x.stride, inputs.RUN.value)),
        x.data,
        input_scales,
        data_of(routes),
        offsets,
        rounded,
        x_scales,
        WIDTH=x.width,
        INPUTS=x.stride,
        SCALE_RUN=format.scale_run,
        ROTATED=format.rotated,
        COPIES=count // max(1, x.count),
        **route_sizes(routes),
    )
    return rounded, x_scales


def _grouped(step: Step, routes: Tensor, experts: int) -> tuple[Any, Any]:
    """Groups rows by expert, once for a layer's products."""
    last_routes, groups = step.shared.get(_grouped, (None, None))
    if last_routes is not routes:
        groups = group_by_expert(step, routes, experts)
        step.shared[_grouped] = routes, groups
    order, counts = groups
    return order, counts


def _expert_offsets(matrices: Sequence[PackedMatrix]) -> NDArray[np.int64]:
    """How far each part of each expert lies from the first expert's, in items, as `[experts * 3]`."""
    distances = [
        0 if part is None else (part.data_ptr() - base.data_ptr()) // base.element_size()
        for matrix in matrices
        for part, base in zip(matrix.data, matrices[0].data, strict=True)
    ]
    return np.array(distances, np.int64)
