"""Operations on weight matrices, as launches of kernels/linear.py."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from triton import cdiv

from elinvar.backend.base import Activation, Floats, PackedMatrix
from elinvar.backend.cuda import launching
from elinvar.backend.cuda.formats import FORMATS
from elinvar.backend.cuda.kernels import linear as kernels
from elinvar.backend.cuda.ops.experts import group_by_expert, route_sizes
from elinvar.backend.cuda.step import Step, Tensor, data_of, operation


@operation
def embed(step: Step, table: PackedMatrix, scale: float, positions: PackedMatrix | None) -> Tensor:
    addend = _look_up(step, step.lists.positions, positions, 1.0, None) if positions else None
    return _look_up(step, step.lists.tokens, table, scale, addend)


@operation
def linear(
    step: Step,
    x: Tensor,
    routes: Tensor | None,
    residual: Tensor | None,
    matrices: Sequence[PackedMatrix],
    gated: bool,
    bias: Floats | None,
    activation: Activation,
) -> Tensor:
    if activation not in ("none", "silu", "gelu"):
        raise ValueError(f"the CUDA back end has no activation {activation}; use --device cpu")
    first = matrices[0]
    format = FORMATS[first.format]
    weights, scales, _ = first.data
    tokens = routes.count if routes else x.count
    out = step.empty(tokens * route_sizes(routes)["TOP_K"], first.outputs)
    order, counts = group_by_expert(step, routes, len(matrices)) if routes else (None, None)
    offsets = step.constants(_expert_offsets(matrices)) if routes else None
    rounded, x_scales = _round_inputs(x, first, routes, offsets, out.count)
    launching.launch(
        kernels.multiply,
        (cdiv(tokens, kernels.ROWS.value), cdiv(first.outputs, kernels.OUTPUTS.value), len(matrices)),
        rounded,
        x_scales,
        weights,
        scales,
        step.constants(bias),
        data_of(residual),
        order,
        counts,
        offsets,
        out.data,
        tokens,
        len(weights),
        out.stride,
        INPUTS=x.stride,
        NIBBLES=format.nibbles,
        CHANNEL_SCALES=format.channel_scales,
        SCALE_RUN=format.scale_run,
        GATED=gated,
        ACTIVATION=activation,
        num_stages=3 if weights.dtype == torch.float32 else 6,
    )
    return out


def _look_up(step: Step, ids: Any, table: PackedMatrix, scale: float, addend: Tensor | None) -> Tensor:
    format = FORMATS[table.format]
    weights, scales, input_scales = table.data
    if input_scales is not None:
        raise ValueError(f"the CUDA back end cannot look rows up in a table of {table.format}")
    out = step.empty(step.shape.rows, table.inputs)
    launching.launch(
        kernels.embed,
        (out.count, cdiv(out.stride, kernels.RUN.value)),
        ids,
        weights,
        scales,
        data_of(addend),
        out.data,
        scale,
        len(weights),
        INPUTS=out.stride,
        NIBBLES=format.nibbles,
        CHANNEL_SCALES=format.channel_scales,
        SCALE_RUN=format.scale_run,
        ROTATED=format.rotated,
    )
    return out


def _round_inputs(
    x: Tensor, matrix: PackedMatrix, routes: Tensor | None, offsets: Any, count: int
) -> tuple[Any, Any]:
    """`count` rows of inputs in the type that the weights multiply, and for int8 their scales."""
    format = FORMATS[matrix.format]
    weights, scales, input_scales = matrix.data
    rounded = weights.new_empty((count, x.stride), dtype=format.floats or torch.int8)
    x_scales = None if scales is None else x.data.new_empty((count, x.stride // format.scale_run))
    launching.launch(
        kernels.round_inputs,
        (count, cdiv(x.stride, kernels.RUN.value)),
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


def _expert_offsets(matrices: Sequence[PackedMatrix]) -> NDArray[np.int64]:
    """How far each part of each expert lies from the first expert's, in items, as `[experts * 3]`."""
    if len({matrix.format for matrix in matrices}) > 1:
        raise ValueError("the experts of a layer differ in format")
    distances = [
        0 if part is None else (part.data_ptr() - base.data_ptr()) // base.element_size()
        for matrix in matrices
        for part, base in zip(matrix.data, matrices[0].data, strict=True)
    ]
    return np.array(distances, np.int64)
