"""Paged attention. The same kernels, with the same tiles, serve prefill and decode.

The context is split at fixed absolute positions. Each split is summed from nothing into a part, and a
row's parts are joined in order: by the program that summed them, or by `join_parts` if the span is
spread. Both do the same arithmetic. Keys that a row cannot see leave its sums exactly as they were, so
it does not matter which other rows share its tile.

A softmax is three things: the `peak` of its scores, the `total` of its weights, and the values `mixed` by
them. Weights are relative to the peak. Scores are in units of log 2, since the queries are scaled so.
"""

import triton
import triton.language as tl

from elinvar.backend.cuda.kernels import attention_plan as plan
from elinvar.backend.cuda.kernels.attention_heads import BLOCK
from elinvar.backend.cuda.kernels.math import capped
from elinvar.backend.cuda.kernels.primitives import OVERLAPS, dot, wait_for_inputs

LOG2_E = tl.constexpr(1.4426950408889634)
_NO_PEAK = tl.constexpr(-1e30)  # Finite, so that the difference of two is 0.
_JOIN_STAGES = tl.constexpr(9)  # Eight parts are asked for at once.


@triton.jit
def _start(sinks: tl.tensor, heads: tl.tensor, exists: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The peak and the total before any part."""
    peak = tl.full(heads.shape, _NO_PEAK, tl.float32)
    total = tl.zeros(heads.shape, tl.float32)
    if sinks is not None:
        peak = tl.load(sinks + heads, exists, 0.0) * LOG2_E
        total += 1.0
    return peak, total


@triton.jit
def _join(
    peak: tl.tensor,
    total: tl.tensor,
    mixed: tl.tensor,
    part_peak: tl.tensor,
    part_total: tl.tensor,
    part_mixed: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Adds a part to a softmax. An empty part changes nothing."""
    higher = tl.maximum(peak, part_peak)
    earlier = tl.exp2(peak - higher)
    later = tl.exp2(part_peak - higher)
    total = total * earlier + part_total * later
    mixed = tl.fma(part_mixed, tl.broadcast_to(later[:, None], mixed.shape), mixed * earlier[:, None])
    return higher, total, mixed


@triton.jit
def _finish(
    total: tl.tensor,
    mixed: tl.tensor,
    out: tl.tensor,
    out_rows: tl.tensor,
    heads: tl.tensor,
    dims: tl.tensor,
    exists: tl.tensor,
    VALUE_DIM: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
) -> None:
    """Normalizes results, and writes them."""
    inside = exists[:, None] & (dims < VALUE_DIM)[None, :]
    result = mixed * (1.0 / total)[:, None]
    at = out + out_rows.to(tl.int64) * OUT_STRIDE + heads * VALUE_DIM
    tl.store(at[:, None] + dims[None, :], result.to(out.dtype.element_ty), inside)


@triton.jit
def _find_rows(
    natural: tl.tensor,
    count: tl.tensor,
    kv_head: tl.tensor,
    head_tile: tl.tensor,
    SHARING: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The token and the query head of each row of a tile, and whether it has one.

    `natural` is any number, not negative, that has just been loaded. It keeps the compiler from working
    these out once for all tasks, and holding them in registers that the loop over keys needs.
    """
    rows = (tl.arange(0, ROWS) + tl.minimum(natural, 0)).to(tl.uint32)
    tokens = (rows // TILE_HEADS).to(tl.int32)
    sharers = head_tile * TILE_HEADS + (rows % TILE_HEADS).to(tl.int32)
    return tokens, kv_head * SHARING + sharers, (tokens < count) & (sharers < SHARING)


@triton.jit
def _is_below(x: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """`0 <= x < limit`, in one instruction."""
    return x.to(tl.uint32) < limit.to(tl.uint32)


@triton.jit
def _load_f16(at: tl.tensor, stored: tl.tensor) -> tl.tensor:
    """Loads keys or values, without their scales."""
    found = tl.load(at, stored[:, None], 0.0)
    if found.dtype == tl.int8:
        # These are the bits of the f16 `1152 + found`. The instruction that converts is much slower.
        found = (found.to(tl.int16) + 0x6480).to(tl.float16, bitcast=True) - 1152.0
    return found


@triton.jit
def _load_blocks(table: tl.tensor, first: tl.tensor, end: tl.tensor, KEYS: tl.constexpr) -> tl.tuple:
    """The blocks of `KEYS` positions, as a tuple of scalars."""
    blocks: tl.tuple = ()
    for index in tl.static_range(KEYS // BLOCK):
        blocks += (tl.load(table + first // BLOCK + index, first + index * BLOCK < end, 0),)
    return blocks


@triton.jit
def _find_pages(
    blocks: tl.tuple, block_pages: tl.tensor, page: tl.tensor, KEYS: tl.constexpr, PAGE_ITEMS: tl.constexpr
) -> tl.tensor:
    """Where each position's page starts, in items."""
    starts = tl.zeros((KEYS,), tl.int64)
    for index in tl.static_range(KEYS // BLOCK):
        start = (blocks[index].to(tl.int64) * block_pages + page) * PAGE_ITEMS
        starts = tl.where(tl.arange(0, KEYS) // BLOCK == index, start, starts)
    return tl.multiple_of(starts, 64)


@triton.jit(do_not_specialize=["window", "first_page", "block_pages"])
def attend_parts(
    tasks: tl.tensor,
    queries: tl.tensor,
    tables: tl.tensor,
    items: tl.tensor,
    scales: tl.tensor,
    parts: tl.tensor,
    statistics: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    cap: tl.tensor,
    window: tl.tensor,
    first_page: tl.tensor,
    block_pages: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    KEY_DIMS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    VALUE_DIMS: tl.constexpr,
    LATENT: tl.constexpr,
    PAGE_ITEMS: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    SPLIT: tl.constexpr,
    LONG_SPLIT: tl.constexpr,
) -> None:
    """Runs the tasks of attention_plan.py. A tile's rows are tokens by `TILE_HEADS` query heads.

    The grid's first axis is KV heads, by tiles of their query heads, by runs of `VALUES` dimensions.
    Its second is workers, which take the tasks in turn.
    """
    wait_for_inputs()
    SHARING: tl.constexpr = HEADS // KV_HEADS
    HEAD_TILES: tl.constexpr = (SHARING + TILE_HEADS - 1) // TILE_HEADS
    RUNS: tl.constexpr = VALUE_DIMS // VALUES
    run = tl.program_id(0) % RUNS
    head_tile = tl.program_id(0) // RUNS % HEAD_TILES
    kv_head = tl.program_id(0) // RUNS // HEAD_TILES
    key_dims = tl.arange(0, KEY_DIMS)[None, :]
    latent_dims = tl.arange(0, VALUE_DIMS)[None, :]
    value_dims = run * VALUES + tl.arange(0, VALUES)
    slots = tl.arange(0, KEYS) % BLOCK

    task = tasks + tl.program_id(1) * plan.WORDS
    count = tl.load(task + plan.TOKENS)
    while count > 0:
        position = tl.load(task + plan.POSITION)
        table = tables + tl.load(task + plan.TABLE)
        begin = tl.load(task + plan.BEGIN)
        end = tl.load(task + plan.END)
        blocks = _load_blocks(table, begin // KEYS * KEYS, end, KEYS)
        tokens, heads, live = _find_rows(position, count, kv_head, head_tile, SHARING, TILE_HEADS, ROWS)
        query_rows = tl.load(task + plan.QUERY_ROW) + tokens
        query_at = queries + (query_rows * HEADS + heads).to(tl.int64) * (KEY_DIMS + LATENT * VALUE_DIMS)
        query = tl.load(query_at[:, None] + key_dims, live[:, None], 0.0)
        if LATENT:
            latent_query = tl.load(query_at[:, None] + KEY_DIMS + latent_dims, live[:, None], 0.0)

        peak, total = _start(sinks, heads, live)
        mixed = tl.zeros((ROWS, VALUES), tl.float32)
        part_peak = tl.full((ROWS,), _NO_PEAK, tl.float32)
        part_total = tl.zeros((ROWS,), tl.float32)
        part_mixed = tl.zeros((ROWS, VALUES), tl.float32)
        # One loop runs through all splits, so that its pipeline of loads never drains.
        # On Hopper there are no registers to spare for what the compiler would lift out of it.
        for first in tl.range(begin // KEYS * KEYS, end, KEYS, disable_licm=OVERLAPS):
            stored = _is_below(first - begin + tl.arange(0, KEYS), end - begin)
            pages = _find_pages(blocks, block_pages, first_page + kv_head, KEYS, PAGE_ITEMS)
            # A turn ahead, or Triton would give the table's load half of the pipeline's stages.
            blocks = _load_blocks(table, first + KEYS, end, KEYS)
            key_at = (items + pages + slots * KEY_DIMS)[:, None]
            value_at = (items + pages + BLOCK * KEY_DIMS + slots * VALUE_DIMS)[:, None]
            keys = _load_f16(key_at + key_dims, stored)
            scores = dot(query, tl.trans(keys), tl.zeros((ROWS, KEYS), tl.float32))
            if scales is not None:
                scale_at = scales + pages // 4 + BLOCK * (KEY_DIMS + VALUE_DIMS) // 4 + slots
                scores *= tl.load(scale_at, stored, 0.0)[None, :]
                value_scales = tl.load(scale_at + BLOCK, stored, 0.0)
            if LATENT:
                latents = _load_f16(value_at + latent_dims, stored)
                more = dot(latent_query, tl.trans(latents), tl.zeros((ROWS, KEYS), tl.float32))
                scores += more if scales is None else more * value_scales[None, :]
            if cap is not None:
                scores = capped(scores, cap)
            if (first + KEYS > position + 1) | (first < position + count - window):
                in_window = (first + window - 1 - position - tokens)[:, None] + tl.arange(0, KEYS)[None, :]
                scores = tl.where(_is_below(in_window, window), scores, -float("inf"))

            highest = tl.max(scores, 1)
            if (first > begin) & plan.starts_split(first, SPLIT, LONG_SPLIT):
                peak, total, mixed = _join(peak, total, mixed, part_peak, part_total, part_mixed)
                part_peak = tl.full((ROWS,), _NO_PEAK, tl.float32)
                part_total = tl.zeros((ROWS,), tl.float32)
                part_mixed = tl.zeros((ROWS, VALUES), tl.float32)
                # Using the scores keeps this branch after their product, and the last turn's runs until then.
                highest = tl.maximum(highest, _NO_PEAK)
            higher = tl.maximum(part_peak, highest)
            weights = tl.exp2(scores - higher[:, None])
            rescale = tl.exp2(part_peak - higher)
            part_peak = higher
            part_total = part_total * rescale + tl.sum(weights, 1)
            values = _load_f16(value_at + value_dims[None, :], stored)
            if scales is not None:
                values = (values.to(tl.float32) * value_scales[:, None]).to(tl.float16)
            part_mixed = dot(weights.to(tl.float16), values, part_mixed * rescale[:, None])

        first_part = tl.load(task + plan.PART)
        out_row = tl.load(task + plan.OUT_ROW)
        tokens, heads, live = _find_rows(out_row, count, kv_head, head_tile, SHARING, TILE_HEADS, ROWS)
        if first_part >= 0:
            part = (first_part + tokens) * HEADS + heads
            tl.store(parts + part[:, None] * VALUE_DIMS + value_dims[None, :], part_mixed, live[:, None])
            # Every run stores the same statistics.
            tl.store(statistics + 2 * part, part_peak, live)
            tl.store(statistics + 2 * part + 1, part_total, live)
        else:
            peak, total, mixed = _join(peak, total, mixed, part_peak, part_total, part_mixed)
            _finish(total, mixed, out, out_row + tokens, heads, value_dims, live, VALUE_DIM, OUT_STRIDE)
        task += tl.num_programs(1) * plan.WORDS
        count = tl.load(task + plan.TOKENS)


@triton.jit
def join_parts(
    joins: tl.tensor,
    parts: tl.tensor,
    statistics: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    VALUE_DIMS: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Finishes the spans that were spread. The grid is spans, tiles of heads, and workers that take a
    span's tokens in turn."""
    wait_for_inputs()
    join = joins + tl.program_id(0) * plan.WORDS
    count = tl.load(join + plan.TOKENS)
    splits = tl.load(join + plan.SPLITS)
    first_part = tl.load(join + plan.PART)
    heads = tl.program_id(1) * TILE + tl.arange(0, TILE)
    exists = heads < HEADS
    dims = tl.arange(0, VALUE_DIMS)
    for token in range(tl.program_id(2), count, tl.num_programs(2)):
        peak, total = _start(sinks, heads, exists)
        mixed = tl.zeros((TILE, VALUE_DIMS), tl.float32)
        for split in tl.range(splits, num_stages=_JOIN_STAGES):
            part = (first_part + split * count + token) * HEADS + heads
            part_peak = tl.load(statistics + 2 * part, exists, 0.0)
            part_total = tl.load(statistics + 2 * part + 1, exists, 0.0)
            part_mixed = tl.load(parts + part[:, None] * VALUE_DIMS + dims[None, :], exists[:, None], 0.0)
            peak, total, mixed = _join(peak, total, mixed, part_peak, part_total, part_mixed)
        out_row = tl.load(join + plan.OUT_ROW) + token
        _finish(total, mixed, out, out_row, heads, dims, exists, VALUE_DIM, OUT_STRIDE)
