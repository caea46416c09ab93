"""Operations over whole texts, as launches of kernels/encoder.py."""

from typing import Any, NamedTuple

import torch
from triton import next_power_of_2

from elinvar.backend.base import Floats
from elinvar.backend.cuda import launching
from elinvar.backend.cuda.kernels import encoder as kernels
from elinvar.backend.cuda.launching import cdiv
from elinvar.backend.cuda.step import Step, Tensor, data_of, operation
from elinvar.backend.ops.encoder import PoolingMode

# Tensor cores multiply no fewer dimensions.
_LEAST_DIMS = 16
# Of the heads that one program prepares: 8 numbers for each thread.
_PREPARED_TILE = 1024
# Pooling and token types take tiles of so many tokens and columns. A row of one is a line of the cache.
_ROWS = 64
_COLUMNS = 32


class _Tiling(NamedTuple):
    """Attention's tile. It is part of the arithmetic, so only the layer chooses it."""

    rows: int
    keys: int
    warps: int
    stages: int


def _tiling(dims: int, has_bias: bool) -> _Tiling:
    """A bias or a larger head leaves fewer registers for scores, and less shared memory for keys."""
    if dims <= 64 and not has_bias:
        return _Tiling(64, 64, 4, 3)
    if dims <= 128:
        return _Tiling(64, 32, 4, 3)
    if dims <= 256:
        return _Tiling(64, 32, 8, 2)
    return _Tiling(16, 16, 8, 1)


@operation
def encoder_attention(
    step: Step,
    qkv: Tensor,
    angles: Tensor | None,
    heads: int,
    kv_heads: int,
    head_dim: int,
    scale: float,
    reach: int | None,
    query_weight: Floats | None,
    key_weight: Floats | None,
    epsilon: float,
    relative_bias: Floats | None,
    first_only: bool | None,
    result_dtype: Any = torch.float32,
) -> Tensor:
    dims = max(_LEAST_DIMS, next_power_of_2(head_dim))
    sizes = {"HEADS": heads, "KV_HEADS": kv_heads, "HEAD_DIM": head_dim, "DIMS": dims}
    prepared = qkv.data.new_empty((qkv.count, heads + 2 * kv_heads, dims), dtype=torch.float16)
    heads_in_tile = min(next_power_of_2(heads), cdiv(_PREPARED_TILE, dims))
    launching.launch(
        kernels.prepare_heads,
        (qkv.count, cdiv(heads, heads_in_tile)),
        qkv.data,
        data_of(angles),
        step.constants(query_weight),
        step.constants(key_weight),
        prepared,
        epsilon,
        QKV_STRIDE=qkv.stride,
        ANGLE_STRIDE=angles.stride if angles else 0,
        ROTATED=angles.width if angles else 0,
        HEADS_IN_TILE=heads_in_tile,
        **sizes,
    )

    tiling = _tiling(dims, relative_bias is not None)
    tile_texts = None if first_only else _tile_texts(step, tiling.rows)
    out = step.empty(step.shape.outputs if first_only else qkv.count, heads * head_dim, result_dtype)
    launching.launch(
        kernels.attend_both_ways,
        (_count_texts(step) if tile_texts is None else len(tile_texts), heads),
        prepared,
        step.lists.spans,
        tile_texts,
        step.constants(relative_bias),
        out.data,
        scale * kernels.LOG2_E.value,
        OUT_STRIDE=out.stride,
        REACH=reach,
        BIAS_REACH=0 if relative_bias is None else len(relative_bias) // heads // 2,
        ROWS=tiling.rows,
        KEYS=tiling.keys,
        **sizes,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    return out


@operation
def pool(step: Step, x: Tensor, mode: PoolingMode) -> Tensor:
    out = step.empty(step.shape.outputs, x.width)
    launching.launch(
        kernels.pool_rows,
        (_count_texts(step), cdiv(out.width, _COLUMNS)),
        x.data,
        step.lists.spans,
        out.data,
        STRIDE=out.stride,
        MODE=mode,
        ROWS=_ROWS,
        COLUMNS=_COLUMNS,
    )
    return out


@operation
def add_token_types(step: Step, x: Tensor, table: Floats) -> Tensor:
    out = step.empty(x.count, x.width)
    tile_texts = _tile_texts(step, _ROWS)
    launching.launch(
        kernels.add_types,
        (len(tile_texts), cdiv(out.width, _COLUMNS)),
        x.data,
        step.constants(table),
        step.lists.spans,
        tile_texts,
        out.data,
        WIDTH=out.width,
        STRIDE=out.stride,
        HAS_SECOND=len(table) > x.width,
        ROWS=_ROWS,
        COLUMNS=_COLUMNS,
    )
    return out


def _count_texts(step: Step) -> int:
    """Each text has a span and an output, but the two may be padded unequally."""
    return min(step.shape.spans, step.shape.outputs)


def _tile_texts(step: Step, rows: int) -> Any:
    """The text of each tile of so many tokens."""
    key = ("tile_texts", rows)
    if key not in step.shared:
        texts = step.shape.spans
        step.shared[key] = torch.zeros(step.shape.rows // rows + texts, dtype=torch.int32, device=step.device)
        launching.launch(
            kernels.number_tiles, (texts,), step.lists.spans, step.shared[key], ROWS=rows, num_warps=1
        )
    return step.shared[key]
