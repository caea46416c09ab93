"""Attention, as three launches a layer, and one a step that plans the work of like layers."""

from typing import Any, NamedTuple

import torch

from elinvar.backend.base import CacheShape, Floats
from elinvar.backend.cuda import attention_tiles, launching
from elinvar.backend.cuda.attention_tiles import Tile
from elinvar.backend.cuda.kernels import attention as kernels
from elinvar.backend.cuda.kernels import attention_heads, attention_plan
from elinvar.backend.cuda.step import Step, Tensor, data_of, operation

_NO_WINDOW = 1 << 24
_LONGEST_AXIS = 65535  # Of a grid, but for its first.
# Floats for each program of 128 threads. Few, since decoding waits for one program's loads.
_STORED_AT_ONCE = 1024
_JOINED_AT_ONCE = 512


class _Columns(NamedTuple):
    """Where the parts of a row of `qkv` begin, and how far apart their heads lie."""

    query_stride: int
    keys: int | None
    values: int | None
    gates: int
    gate_stride: int
    """0 if there are none."""
    width: int


class _Work(NamedTuple):
    """All that a plan depends on, but for the batch."""

    group: int
    window: int
    tile: Tile
    tile_tokens: int
    programs: int
    """For each task."""
    capacity: int
    """In parts, each of which has all the heads of one token."""
    outputs_only: bool
    output_queries: bool


class _Plan(NamedTuple):
    tasks: Any
    joins: Any
    workers: int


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
    value_weight: Floats | None = None,
    parts: str | None = None,
    gate: str | None = None,
    sinks: Floats | None = None,
    position_beta: float | None = None,
    position_period: int | None = None,
    outputs_only: bool | None = None,
    result_dtype: Any = torch.float32,
) -> Tensor:
    cache = step.caches[group]
    shape, page, lists = cache.shape, cache.page, step.lists
    columns = _find_columns(shape, heads, parts, gate)
    rotated = angles.width if angles else 0
    if qkv.width != columns.width or heads % shape.kv_heads or rotated > page.key_dim:
        raise ValueError("the rows do not fit the attention heads")
    # A layer that stores nothing is given only the rows that attend.
    output_queries = bool(outputs_only) and parts == "q"
    if qkv.count != (step.shape.outputs if output_queries else step.shape.rows):
        raise ValueError("the CUDA back end's attention has the wrong rows; use --device cpu")
    if shape.latent_dim and any(weight is not None for weight in (query_weight, key_weight, value_weight)):
        raise ValueError("the CUDA back end's latent attention has no norms of heads; use --device cpu")
    out = step.empty(
        step.shape.outputs if outputs_only else step.shape.rows, heads * page.value_dim, result_dtype
    )

    tile = attention_tiles.choose_tile(shape, window)
    sharing = heads // shape.kv_heads
    tile_heads = min(sharing, tile.rows)
    part_bytes = 4 * heads * (page.value_dims + 2)
    work = _Work(
        group=group,
        window=window or _NO_WINDOW,
        tile=tile,
        tile_tokens=tile.rows // tile_heads,
        programs=shape.kv_heads * _cdiv(sharing, tile_heads) * (page.value_dims // tile.values),
        capacity=min(attention_tiles.SCRATCH_BYTES // part_bytes, attention_tiles.MOST_PARTS),
        outputs_only=bool(outputs_only),
        output_queries=output_queries,
    )
    if work not in step.shared:
        step.shared[work] = _plan(step, work)
    plan = step.shared[work]

    is_latent = int(shape.latent_dim > 0)
    queries = qkv.data.new_empty(
        (qkv.count, heads, page.key_dims + is_latent * page.value_dims), dtype=torch.float16
    )
    pages = (layer * shape.kv_heads, shape.layers * shape.kv_heads)
    sizes = {
        "HEADS": heads,
        "VALUE_DIM": page.value_dim,
        "VALUE_DIMS": page.value_dims,
        "QKV_STRIDE": qkv.stride,
    }
    layout = {
        "KV_HEADS": shape.kv_heads,
        "KEY_DIMS": page.key_dims,
        "LATENT": is_latent,
        "PAGE_ITEMS": page.bytes // cache.items.element_size(),
    }
    stored_heads = _STORED_AT_ONCE // max(page.key_dims, page.value_dims)
    kv_heads = 0 if parts == "q" else shape.kv_heads
    launching.launch(
        attention_heads.store_heads,
        (_cdiv(qkv.count * heads, stored_heads) + _cdiv(qkv.count * kv_heads, stored_heads),),
        qkv.data,
        data_of(angles),
        step.constants(query_weight),
        step.constants(key_weight),
        step.constants(value_weight),
        lists.output_rows if output_queries else None,
        lists.positions,
        lists.table_starts[group],
        lists.tables,
        cache.items,
        cache.scales,
        queries,
        step.faults,
        scale * kernels.LOG2_E.value,
        epsilon,
        position_beta,
        position_period or 1,
        qkv.count,
        *pages,
        KEY_DIM=page.key_dim,
        QUERY_STRIDE=columns.query_stride,
        KEY_START=columns.keys,
        VALUE_START=columns.values,
        ANGLE_STRIDE=angles.stride if angles else 0,
        ROTATED=rotated,
        TILE=stored_heads,
        **sizes,
        **layout,
    )
    if not out.count:
        return out

    mixed = queries.new_empty((work.capacity, heads, page.value_dims), dtype=torch.float32)
    statistics = mixed.new_empty((work.capacity, heads, 2))  # Each part's peak and total.
    results = (mixed, statistics, step.constants(sinks), qkv.data, out.data)
    sizes |= {"OUT_STRIDE": out.stride, "GATE_START": columns.gates, "GATE_STRIDE": columns.gate_stride}
    launching.launch(
        kernels.attend_parts,
        (work.programs, plan.workers),
        plan.tasks,
        queries,
        lists.tables,
        cache.items,
        cache.scales,
        *results,
        cap * kernels.LOG2_E.value if cap > 0 else None,
        work.window,
        *pages,
        TILE_HEADS=tile_heads,
        ROWS=tile.rows,
        KEYS=tile.keys,
        VALUES=tile.values,
        SPLIT=tile.split,
        LONG_SPLIT=tile.long_split,
        **sizes,
        **layout,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    joined_heads = _JOINED_AT_ONCE // page.value_dims
    token_workers = min(work.tile_tokens, _cdiv(out.count, step.shape.spans))
    launching.launch(
        kernels.join_parts,
        (step.shape.spans, _cdiv(heads, joined_heads), token_workers),
        plan.joins,
        *results,
        TILE=joined_heads,
        **sizes,
    )
    return out


def _find_columns(shape: CacheShape, heads: int, parts: str | None, gate: str | None) -> _Columns:
    if shape.latent_dim and (parts != "qk" or gate):
        raise ValueError("latent attention takes only qk")
    query_stride = shape.head_dim * (2 if gate == "interleaved" else 1)
    kv_width = shape.kv_heads * shape.head_dim
    width = heads * query_stride
    keys = values = None
    if parts != "q":
        keys = width
        values = keys if parts == "qk" else keys + kv_width
        width = values + kv_width
        if shape.latent_dim:
            values += shape.head_dim - shape.latent_dim
    if gate == "interleaved":
        return _Columns(query_stride, keys, values, shape.head_dim, query_stride, width)
    gate_stride = {None: 0, "heads": 1, "elements": shape.head_dim}[gate]
    return _Columns(
        query_stride, keys, values, width if gate else 0, gate_stride, width + heads * gate_stride
    )


def _plan(step: Step, work: _Work) -> _Plan:
    shape = step.shape
    tokens = shape.outputs if work.outputs_only else shape.rows
    tiles = min(tokens, shape.spans + tokens // work.tile_tokens)
    # The interpreter runs one program at a time, so it gains nothing from more.
    least = 1 if launching.INTERPRETED else work.tile.programs // work.programs
    workers = min(max(tiles, least), _LONGEST_AXIS)
    words = attention_plan.WORDS.value
    tasks = step.faults.new_empty((tiles + work.capacity + workers, words))
    joins = step.faults.new_empty((shape.spans, words))
    launching.launch(
        attention_plan.plan_tasks,
        (shape.spans if tokens else 0,),
        step.lists.spans,
        step.lists.table_starts[work.group],
        step.lists.output_rows if work.outputs_only else None,
        tasks,
        joins,
        shape.outputs,
        work.window,
        work.tile_tokens,
        work.capacity,
        workers,
        SPLIT=work.tile.split,
        LONG_SPLIT=work.tile.long_split,
        OUTPUT_QUERIES=work.output_queries,
    )
    return _Plan(tasks, joins, workers)


def _cdiv(size: int, divisor: int) -> int:
    """Triton's own takes microseconds on the host."""
    return -(-size // divisor)
