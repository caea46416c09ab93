"""The operations around latent attention, each below its kernel. A program takes one head of one token."""

from typing import Any

import torch
import triton
import triton.language as tl

from elinvar.backend.base import Floats
from elinvar.backend.cuda import launching
from elinvar.backend.cuda.kernels.math import inverse_rms
from elinvar.backend.cuda.kernels.primitives import wait_for_inputs
from elinvar.backend.cuda.step import Step, Tensor, operation
from elinvar.backend.graph import Shape


@triton.jit
def _latent_qk(
    queries: tl.tensor,
    absorbed: tl.tensor,
    compressed: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    epsilon: tl.tensor,
    HEADS: tl.constexpr,
    QUERY_DIM: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    LATENT_DIM: tl.constexpr,
    KEY_START: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    QUERY_STRIDE: tl.constexpr,
    ABSORBED_STRIDE: tl.constexpr,
    COMPRESSED_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The key counts as the head after the last."""
    wait_for_inputs()
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    dims = tl.arange(0, TILE)
    in_rotary = dims < ROTARY_DIM
    in_latent = dims < LATENT_DIM
    # Attention rotates dimension i with i + ROTARY_DIM / 2, so interleaved pairs are moved there.
    sources = dims % (ROTARY_DIM // 2) * 2 + dims // (ROTARY_DIM // 2) if INTERLEAVED else dims
    if head < HEADS:
        query_end = queries + row * QUERY_STRIDE + (head + 1) * QUERY_DIM
        rotary = tl.load(query_end - ROTARY_DIM + sources, in_rotary, 0.0)
        latent = tl.load(absorbed + (row * HEADS + head) * ABSORBED_STRIDE + dims, in_latent, 0.0)
    else:
        key = compressed + row * COMPRESSED_STRIDE + KEY_START
        rotary = tl.load(key + LATENT_DIM + sources, in_rotary, 0.0)
        latent = tl.load(key + dims, in_latent, 0.0)
        latent *= inverse_rms(tl.sum(latent * latent), LATENT_DIM, epsilon)
        latent *= tl.load(weight + dims, in_latent, 0.0)
    at = out + row * OUT_STRIDE + head * (ROTARY_DIM + LATENT_DIM) + dims
    tl.store(at, rotary, in_rotary)
    tl.store(at + ROTARY_DIM, latent, in_latent)


@operation
def latent_qk(
    step: Step,
    result_shape: Shape,
    queries: Tensor,
    absorbed: Tensor,
    compressed: Tensor,
    interleaved: bool,
    weight: Floats,
    epsilon: float,
) -> Tensor:
    heads = absorbed.count // queries.count
    head_dim = result_shape.width // (heads + 1)
    rotary_dim = head_dim - absorbed.width
    out = step.empty(queries.count, result_shape.width)
    launching.launch(
        _latent_qk,
        (out.count, heads + 1),
        queries.data,
        absorbed.data,
        compressed.data,
        step.constants(weight),
        out.data,
        epsilon,
        HEADS=heads,
        QUERY_DIM=queries.width // heads,
        ROTARY_DIM=rotary_dim,
        LATENT_DIM=absorbed.width,
        KEY_START=compressed.width - head_dim,
        INTERLEAVED=interleaved,
        QUERY_STRIDE=queries.stride,
        ABSORBED_STRIDE=absorbed.stride,
        COMPRESSED_STRIDE=compressed.stride,
        OUT_STRIDE=out.stride,
        TILE=triton.next_power_of_2(max(rotary_dim, absorbed.width)),
    )
    return out


@triton.jit
def _copy_heads(
    x: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    X_TOKEN_STRIDE: tl.constexpr,
    X_HEAD_STRIDE: tl.constexpr,
    OUT_TOKEN_STRIDE: tl.constexpr,
    OUT_HEAD_STRIDE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    wait_for_inputs()
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    dims = tl.arange(0, TILE)
    values = tl.load(x + token * X_TOKEN_STRIDE + head * X_HEAD_STRIDE + dims, dims < WIDTH, 0.0)
    at = out + token * OUT_TOKEN_STRIDE + head * OUT_HEAD_STRIDE + dims
    tl.store(at, values.to(out.dtype.element_ty), dims < WIDTH)


@operation
def split_heads(step: Step, result_shape: Shape, x: Tensor, result_dtype: Any = torch.float32) -> Tensor:
    heads, width = result_shape.fanout, result_shape.width
    out = step.empty(x.count * heads, width, result_dtype)
    launching.launch(
        _copy_heads,
        (x.count, heads),
        x.data,
        out.data,
        WIDTH=width,
        X_TOKEN_STRIDE=x.stride,
        X_HEAD_STRIDE=x.width // heads,
        OUT_TOKEN_STRIDE=heads * out.stride,
        OUT_HEAD_STRIDE=out.stride,
        TILE=triton.next_power_of_2(width),
    )
    return out


@operation
def join_heads(step: Step, result_shape: Shape, x: Tensor, result_dtype: Any = torch.float32) -> Tensor:
    heads = result_shape.width // x.width
    out = step.empty(x.count // heads, heads * x.width, result_dtype)
    launching.launch(
        _copy_heads,
        (out.count, heads),
        x.data,
        out.data,
        WIDTH=x.width,
        X_TOKEN_STRIDE=heads * x.stride,
        X_HEAD_STRIDE=x.stride,
        OUT_TOKEN_STRIDE=out.stride,
        OUT_HEAD_STRIDE=x.width,
        TILE=triton.next_power_of_2(x.width),
    )
    return out


@triton.jit
def _head_routes(out: tl.tensor, HEADS: tl.constexpr, STRIDE: tl.constexpr, TILE: tl.constexpr) -> None:
    """A program takes a whole token."""
    wait_for_inputs()
    columns = tl.arange(0, TILE)
    route = tl.where(columns < HEADS, columns, 1).to(tl.float32)
    tl.store(out + tl.program_id(0).to(tl.int64) * STRIDE + columns, route, columns < 2 * HEADS)


@operation
def head_routes(step: Step, result_shape: Shape) -> Tensor:
    """They are the same in every layer."""
    key = ("head_routes", result_shape)
    if key not in step.shared:
        out = step.empty(
            step.shape.outputs if result_shape.outputs_only else step.shape.rows, result_shape.width
        )
        tile = triton.next_power_of_2(out.width)
        launching.launch(
            _head_routes, (out.count,), out.data, HEADS=out.width // 2, STRIDE=out.stride, TILE=tile
        )
        step.shared[key] = out
    routes: Tensor = step.shared[key]
    return routes
