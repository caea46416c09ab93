"""Attention, as the three launches of kernels/attention.py."""

import torch
from triton import cdiv, next_power_of_2

from elinvar.backend.base import Floats
from elinvar.backend.cuda import launching
from elinvar.backend.cuda.cache import block_bytes, padded_head, page_bytes
from elinvar.backend.cuda.kernels import attention as kernels
from elinvar.backend.cuda.ops.rows import output_rows
from elinvar.backend.cuda.step import Step, Tensor, data_of, operation

_NO_WINDOW = 1 << 24


def tile_rows(sharing: int) -> int:
    """Rows in a tile of attention, which are tokens by the `sharing` query heads of one KV head."""
    return max(32, int(next_power_of_2(sharing)))


@operation
def attention(
    step: Step,
    qkv: Tensor,
    angles: Tensor | None,
    group: int,
    layer: int,
    heads: int,
    scale: float,
    window: int,
    cap: float,
    query_weight: Floats | None,
    key_weight: Floats | None,
    epsilon: float,
    outputs_only: bool | None = None,
) -> Tensor:
    cache = step.caches[group]
    shape = cache.shape
    lists = step.lists
    rows, spans, splits = step.shape.rows, step.shape.spans, 1
    dims = padded_head(shape)
    window = window or _NO_WINDOW
    sharing = heads // shape.kv_heads
    head_tiles = cdiv(heads, kernels.HEADS_IN_TILE.value)
    first_page = layer * shape.kv_heads
    pages = (lists.positions, lists.table_starts[group], lists.tables, cache.items, cache.scales)

    out = step.empty(rows, heads * shape.head_dim)
    queries = out.data.new_empty((rows, heads, dims), dtype=torch.float16)
    parts = out.data.new_empty((rows, heads, splits, dims))
    statistics = out.data.new_empty((rows, heads, splits, 2))  # Each part's peak and total.
    launching.launch(
        kernels.store_heads,
        (rows, head_tiles),
        qkv.data,
        data_of(angles),
        step.constants(query_weight),
        step.constants(key_weight),
        *pages,
        queries,
        step.faults,
        epsilon,
        first_page,
        heads,
        shape.kv_heads,
        block_bytes(shape),
        qkv.stride,
        ANGLE_STRIDE=angles.stride if angles else 0,
        HEAD_DIM=shape.head_dim,
        ROTATED=angles.width if angles else 0,
        DIMS=dims,
        PAGE_BYTES=page_bytes(shape),
    )
    launching.launch(
        kernels.attend_parts,
        (spans + (rows - spans) // (tile_rows(sharing) // sharing), shape.kv_heads),
        queries,
        lists.spans,
        *pages,
        parts,
        statistics,
        scale,
        cap,
        window,
        first_page,
        heads,
        spans,
        block_bytes(shape),
        SHARING=sharing,
        ROWS=tile_rows(sharing),
        DIMS=dims,
        PAGE_BYTES=page_bytes(shape),
        CAPPED=cap > 0,
    )
    launching.launch(
        kernels.join_parts,
        (rows, head_tiles),
        parts,
        statistics,
        lists.positions,
        out.data,
        window,
        heads,
        splits,
        out.stride,
        HEAD_DIM=shape.head_dim,
        DIMS=dims,
    )
    return output_rows(step, out) if outputs_only else out
