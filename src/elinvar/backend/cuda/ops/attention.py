"""Attention: three launches a layer and one for gates, and one a step that plans for all like layers."""

from typing import Any, NamedTuple

import torch

from elinvar.backend.base import CacheShape, Floats
from elinvar.backend.cuda import attention_tiles, launching
from elinvar.backend.cuda.attention_tiles import Tile
from elinvar.backend.cuda.cache import Cache
from elinvar.backend.cuda.kernels import attention as kernels
from elinvar.backend.cuda.kernels import attention_heads, attention_plan
from elinvar.backend.cuda.launching import cdiv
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
    heads: int
    window: int
    outputs_only: bool
    output_queries: bool


class _Plan(NamedTuple):
    tile: Tile
    tile_heads: int
    tokens: int
    """That attend."""
    capacity: int
    """In parts, each of which has all the heads of one token."""
    grid: tuple[int, int]
    tasks: Any
    joins: Any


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
    # A layer that stores nothing is given only the rows that attend.
    output_queries = bool(outputs_only) and parts == "q"
    rows = step.shape.outputs if output_queries else step.shape.rows
    if (qkv.count, qkv.width) != (rows, columns.width) or heads % shape.kv_heads or rotated > page.key_dim:
        raise ValueError("the rows do not fit the attention heads")
    if shape.latent_dim and any(weight is not None for weight in (query_weight, key_weight, value_weight)):
        raise ValueError("the CUDA back end's latent attention has no norms of heads; use --device cpu")

    query_dims = page.key_dims + (page.value_dims if shape.latent_dim else 0)
    queries = qkv.data.new_empty((rows, heads, query_dims), dtype=torch.float16)
    tile = _STORED_AT_ONCE // max(page.key_dims, page.value_dims)
    stored_heads = 0 if parts == "q" else shape.kv_heads
    launching.launch(
        attention_heads.store_heads,
        (cdiv(rows * heads, tile) + cdiv(rows * stored_heads, tile),),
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
        rows,
        layer * shape.kv_heads,
        shape.layers * shape.kv_heads,
        HEADS=heads,
        KEY_DIM=page.key_dim,
        QKV_STRIDE=qkv.stride,
        QUERY_STRIDE=columns.query_stride,
        KEY_START=columns.keys,
        VALUE_START=columns.values,
        ANGLE_STRIDE=angles.stride if angles else 0,
        ROTATED=rotated,
        TILE=tile,
        **_page_sizes(cache),
    )

    work = _Work(group, heads, window, bool(outputs_only), output_queries)
    if work not in step.shared:
        step.shared[work] = _plan(step, work)
    mixed = _attend(step, work, queries, layer, cap, sinks, torch.float32 if gate else result_dtype)
    if not gate:
        return mixed
    # It is a launch of its own, since `attend_parts` has no registers left for gates.
    out = step.empty(mixed.count, mixed.width, result_dtype)
    launching.launch(
        attention_heads.gate_heads,
        (out.count, cdiv(out.width, _STORED_AT_ONCE)),
        mixed.data,
        qkv.data,
        lists.output_rows if outputs_only and not output_queries else None,
        out.data,
        HEADS=heads,
        DIM=page.value_dim,
        STRIDE=out.stride,
        QKV_STRIDE=qkv.stride,
        GATE_START=columns.gates,
        GATE_STRIDE=columns.gate_stride,
        TILE=_STORED_AT_ONCE,
    )
    return out


def _attend(
    step: Step, work: _Work, queries: Any, layer: int, cap: float, sinks: Floats | None, dtype: Any
) -> Tensor:
    cache = step.caches[work.group]
    shape, page = cache.shape, cache.page
    plan: _Plan = step.shared[work]
    tile = plan.tile
    out = step.empty(plan.tokens, work.heads * page.value_dim, dtype)
    parts = queries.new_empty((plan.capacity, work.heads, page.value_dims), dtype=torch.float32)
    statistics = parts.new_empty((plan.capacity, work.heads, 2))  # Each part's peak and total.
    results = (parts, statistics, step.constants(sinks), out.data)
    launching.launch(
        kernels.attend_parts,
        plan.grid,
        plan.tasks,
        queries,
        step.lists.tables,
        cache.items,
        cache.scales,
        *results,
        cap * kernels.LOG2_E.value if cap > 0 else None,
        work.window or _NO_WINDOW,
        layer * shape.kv_heads,
        shape.layers * shape.kv_heads,
        HEADS=work.heads,
        OUT_STRIDE=out.stride,
        TILE_HEADS=plan.tile_heads,
        ROWS=tile.rows,
        KEYS=tile.keys,
        VALUES=tile.values,
        SPLIT=tile.split,
        LONG_SPLIT=tile.long_split,
        **_page_sizes(cache),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    joined_heads = _JOINED_AT_ONCE // page.value_dims
    token_workers = min(tile.rows // plan.tile_heads, cdiv(out.count, step.shape.spans))
    launching.launch(
        kernels.join_parts,
        (step.shape.spans, cdiv(work.heads, joined_heads), token_workers),
        plan.joins,
        *results,
        HEADS=work.heads,
        VALUE_DIM=page.value_dim,
        VALUE_DIMS=page.value_dims,
        OUT_STRIDE=out.stride,
        TILE=joined_heads,
    )
    return out


def _page_sizes(cache: Cache) -> dict[str, int]:
    """The constants of a kernel that reads or writes pages."""
    return {
        "KV_HEADS": cache.shape.kv_heads,
        "KEY_DIMS": cache.page.key_dims,
        "VALUE_DIM": cache.page.value_dim,
        "VALUE_DIMS": cache.page.value_dims,
        "LATENT": int(cache.shape.latent_dim > 0),
        "PAGE_ITEMS": cache.page.bytes // cache.items.element_size(),
    }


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
    shape, cache = step.shape, step.caches[work.group]
    tile = attention_tiles.choose_tile(cache.shape, work.window)
    sharing = work.heads // cache.shape.kv_heads
    tile_heads = min(sharing, tile.rows)
    tile_tokens = tile.rows // tile_heads
    part_bytes = 4 * work.heads * (cache.page.value_dims + 2)
    capacity = min(attention_tiles.SCRATCH_BYTES // part_bytes, attention_tiles.MOST_PARTS)

    tokens = shape.outputs if work.outputs_only else shape.rows
    most_tiles = min(tokens, shape.spans + tokens // tile_tokens)
    task_programs = cache.shape.kv_heads * cdiv(sharing, tile_heads) * (cache.page.value_dims // tile.values)
    # The interpreter runs one program at a time, so it gains nothing from more.
    least = 1 if launching.INTERPRETED else tile.programs // task_programs
    workers = min(max(most_tiles, least), _LONGEST_AXIS) if tokens else 0
    words = attention_plan.WORDS.value
    tasks = step.faults.new_empty((most_tiles + capacity + workers, words))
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
        work.window or _NO_WINDOW,
        tile_tokens,
        capacity,
        workers,
        SPLIT=tile.split,
        LONG_SPLIT=tile.long_split,
        OUTPUT_QUERIES=work.output_queries,
    )
    return _Plan(tile, tile_heads, tokens, capacity, (task_programs, workers), tasks, joins)
