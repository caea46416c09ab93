"""Rows on their way into matrix products: looked up in a table, or rounded for the weights."""

import triton
import triton.language as tl

from elinvar.backend.cuda.kernels.integers import GROUP, HALF, hadamard, levels
from elinvar.backend.cuda.kernels.linear import of_expert
from elinvar.backend.cuda.kernels.primitives import wait_for_inputs

RUN = tl.constexpr(1024)
"""Inputs that one program rounds or looks up."""


@triton.jit
def embed(
    ids: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    addend: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    outputs: tl.tensor,
    FIRST: tl.constexpr,
    INPUTS: tl.constexpr,
    LEVELS: tl.constexpr,
    CHANNEL_SCALES: tl.constexpr,
    SCALE_RUN: tl.constexpr,
    ROTATED: tl.constexpr,
) -> None:
    """Looks up a run of one row of a table, which is `FIRST` after its id."""
    wait_for_inputs()
    row = tl.program_id(0).to(tl.int64)
    entry = tl.maximum(tl.load(ids + row), 0).to(tl.int64) + FIRST
    groups = tl.program_id(1) * (RUN // GROUP) + tl.arange(0, RUN // GROUP)[:, None]
    within = tl.arange(0, GROUP)[None, :]
    columns = groups * GROUP + within
    inside = columns < INPUTS
    if LEVELS is not None:
        pairs = tl.load(weights + entry * (INPUTS // 2) + groups * HALF + within % HALF, inside, 0)
        values = tl.where(within < HALF, levels(pairs, 0, LEVELS), levels(pairs, 4, LEVELS)).to(tl.float32)
    else:
        values = tl.load(weights + entry * INPUTS + columns, inside, 0.0).to(tl.float32)
    if ROTATED:
        values = hadamard(values)
    if CHANNEL_SCALES:
        values *= tl.load(scales + entry)
    elif scales is not None:
        values *= tl.load(scales + columns // SCALE_RUN * outputs + entry, inside, 0.0).to(tl.float32)
    values *= scale
    if addend is not None:
        values += tl.load(addend + row * INPUTS + columns, inside, 0.0)
    tl.store(out + row * INPUTS + columns, values, inside)


@triton.jit
def round_inputs(
    x: tl.tensor,
    input_scales: tl.tensor,
    routes: tl.tensor,
    offsets: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    WIDTH: tl.constexpr,
    INPUTS: tl.constexpr,
    SCALE_RUN: tl.constexpr,
    ROTATED: tl.constexpr,
    COPIES: tl.constexpr,
    TOP_K: tl.constexpr,
    ROUTE_STRIDE: tl.constexpr,
) -> None:
    """Rounds inputs to the weights' float type, or to int8 with a scale for every `SCALE_RUN` inputs."""
    wait_for_inputs()
    row = tl.program_id(0).to(tl.int64)
    groups = tl.program_id(1) * (RUN // SCALE_RUN) + tl.arange(0, RUN // SCALE_RUN)
    columns = groups[:, None] * SCALE_RUN + tl.arange(0, SCALE_RUN)[None, :]
    values = tl.load(x + row // COPIES * INPUTS + columns, columns < WIDTH, 0.0)
    if input_scales is not None:
        if routes is not None:
            expert = tl.load(routes + row // TOP_K * ROUTE_STRIDE + row % TOP_K).to(tl.int32)
            input_scales = of_expert(input_scales, offsets, expert, 2)
        values *= tl.load(input_scales + columns, columns < WIDTH, 0.0)
    if ROTATED:
        values = hadamard(values)
    if scales is not None:
        # The floor keeps a run of zeros finite, and the sum carries a fault on.
        scale = (tl.maximum(tl.max(tl.abs(values), 1), 1e-30) + tl.sum(values * 0.0, 1)) / 127.0
        tl.store(scales + row * (INPUTS // SCALE_RUN) + groups, scale, groups < INPUTS // SCALE_RUN)
        values = tl.floor(values / scale[:, None] + 0.5)
    tl.store(out + row * INPUTS + columns, values.to(out.dtype.element_ty), columns < INPUTS)
