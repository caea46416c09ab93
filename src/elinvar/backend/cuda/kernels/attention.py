"""Paged attention. The same three kernels serve prefill and decode.

The context is split at fixed absolute positions. A part is summed a block at a time, and a row's
parts are joined in order. A block that a row cannot see leaves its sums exactly as they were, so
it does not matter which other rows share its tile.

A page is one head of one layer in one block: keys [position][dimension], values likewise, and for
int8 a float32 scale for each of the 64.
"""

import triton
import triton.language as tl

from elinvar.backend.cuda.kernels.math import capped
from elinvar.backend.cuda.kernels.primitives import dot, wait_for_inputs
from elinvar.backend.cuda.kernels.spans import COUNT, FIRST_ROW, WORDS

BLOCK = tl.constexpr(32)
SPLIT = tl.constexpr(512)
HEADS_IN_TILE = tl.constexpr(8)


@triton.jit
def _page(
    tables: tl.tensor,
    table: tl.tensor,
    block: tl.tensor,
    head: tl.tensor,
    block_bytes: tl.tensor,
    PAGE_BYTES: tl.constexpr,
) -> tl.tensor:
    """The offset in bytes of one head's page in one block of a table."""
    return tl.load(tables + table + block).to(tl.int64) * block_bytes + head * PAGE_BYTES


@triton.jit
def _rotated_heads(
    heads: tl.tensor,
    exists: tl.tensor,
    weight: tl.tensor,
    angles: tl.tensor,
    epsilon: tl.tensor,
    HEAD_DIM: tl.constexpr,
    ROTATED: tl.constexpr,
    DIMS: tl.constexpr,
) -> tl.tensor:
    """Loads queries or keys, normalized if they have a weight, and rotated."""
    dims = tl.arange(0, DIMS)
    rotates = dims < ROTATED
    opposite = tl.where(dims < ROTATED // 2, dims + ROTATED // 2, dims - ROTATED // 2)
    partners = tl.where(rotates, opposite, dims)
    inside = exists[:, None] & (dims < HEAD_DIM)[None, :]
    own = tl.load(heads[:, None] + dims[None, :], inside, 0.0)
    other = tl.load(heads[:, None] + partners[None, :], inside, 0.0)
    if weight is not None:
        squares = tl.sum(own * own, 1)[:, None]
        scale = 1.0 / tl.sqrt(squares / HEAD_DIM + epsilon) + squares * 0.0
        own *= scale * tl.load(weight + dims, dims < HEAD_DIM, 0.0)[None, :]
        other *= scale * tl.load(weight + partners, dims < HEAD_DIM, 0.0)[None, :]
    if angles is not None:
        waves = tl.minimum(dims, partners)
        sines = tl.load(angles + ROTATED // 2 + waves, rotates, 0.0)
        own = (
            own * tl.load(angles + waves, rotates, 1.0)[None, :]
            + other * tl.where(dims < partners, -sines, sines)[None, :]
        )
    return own


@triton.jit
def _store(
    items: tl.tensor,
    scales: tl.tensor,
    pages: tl.tensor,
    slot: tl.tensor,
    values: tl.tensor,
    exists: tl.tensor,
    DIMS: tl.constexpr,
) -> None:
    """Rounds heads, `[heads, DIMS]`, and stores them at one slot of their pages."""
    dims = tl.arange(0, DIMS)[None, :]
    if scales is None:
        tl.store(items + pages[:, None] // 2 + slot * DIMS + dims, values.to(tl.float16), exists[:, None])
    else:
        scale = (tl.maximum(tl.max(tl.abs(values), 1), 1e-30) + tl.sum(values * 0.0, 1)) / 127.0
        tl.store(scales + pages // 4 + BLOCK * DIMS // 2 + slot, scale, exists)
        tl.store(
            items + pages[:, None] + slot * DIMS + dims,
            tl.floor(values / scale[:, None] + 0.5).to(tl.int8),
            exists[:, None],
        )


@triton.jit(do_not_specialize=["first_page", "heads", "kv_heads"])
def store_heads(
    qkv: tl.tensor,
    angles: tl.tensor,
    query_weight: tl.tensor,
    key_weight: tl.tensor,
    positions: tl.tensor,
    table_starts: tl.tensor,
    tables: tl.tensor,
    items: tl.tensor,
    scales: tl.tensor,
    queries: tl.tensor,
    faults: tl.tensor,
    epsilon: tl.tensor,
    first_page: tl.tensor,
    heads: tl.tensor,
    kv_heads: tl.tensor,
    block_bytes: tl.tensor,
    qkv_stride: tl.tensor,
    ANGLE_STRIDE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROTATED: tl.constexpr,
    DIMS: tl.constexpr,
    PAGE_BYTES: tl.constexpr,
) -> None:
    """Prepares a token's queries, and stores its keys and values."""
    wait_for_inputs()
    row = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + row)
    if position < 0:
        return
    own = tl.program_id(1) * HEADS_IN_TILE + tl.arange(0, HEADS_IN_TILE)
    dims = tl.arange(0, DIMS)[None, :]
    first = qkv + row * qkv_stride + own * HEAD_DIM
    if angles is not None:
        angles += row * ANGLE_STRIDE
    rotated = _rotated_heads(first, own < heads, query_weight, angles, epsilon, HEAD_DIM, ROTATED, DIMS)
    tl.store(
        queries + (row * heads + own[:, None]) * DIMS + dims, rotated.to(tl.float16), own[:, None] < heads
    )
    if tl.program_id(1) * HEADS_IN_TILE >= kv_heads:
        return

    exists = own < kv_heads
    keys = _rotated_heads(
        first + heads * HEAD_DIM, exists, key_weight, angles, epsilon, HEAD_DIM, ROTATED, DIMS
    )
    values = tl.load(
        first[:, None] + (heads + kv_heads) * HEAD_DIM + dims, exists[:, None] & (dims < HEAD_DIM), 0.0
    )
    LARGEST: tl.constexpr = 65504.0 if scales is None else 3e38
    fits = tl.min(((tl.abs(keys) <= LARGEST) & (tl.abs(values) <= LARGEST)).to(tl.int32), 1)[:, None] > 0
    if tl.min(fits.to(tl.int32)) == 0:
        tl.store(faults + row, 1)
    # Only the key keeps a fault: masked scores are selected away, but masked values are multiplied by 0.
    pages = _page(
        tables, tl.load(table_starts + row), position // BLOCK, first_page + own, block_bytes, PAGE_BYTES
    )
    _store(items, scales, pages, position % BLOCK, tl.where(fits, keys, float("nan")), exists, DIMS)
    _store(items, scales, pages, position % BLOCK + BLOCK, tl.where(fits, values, 0.0), exists, DIMS)


@triton.jit
def _find_tile(
    spans: tl.tensor, span_count: tl.tensor, tile: tl.tensor, TOKENS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's first row and its number of tokens, which is 0 past the last tile."""
    first_row = tl.zeros((), tl.int32)
    tokens = tl.zeros((), tl.int32)
    for span in range(span_count):
        count = tl.load(spans + span * WORDS + COUNT)
        if (tile >= 0) & (tile * TOKENS < count):
            first_row = tl.load(spans + span * WORDS + FIRST_ROW) + tile * TOKENS
            tokens = tl.minimum(count - tile * TOKENS, TOKENS)
        tile -= tl.cdiv(count, TOKENS)
    return first_row, tokens


@triton.jit(do_not_specialize=["first_page", "heads", "span_count"])
def attend_parts(
    queries: tl.tensor,
    spans: tl.tensor,
    positions: tl.tensor,
    table_starts: tl.tensor,
    tables: tl.tensor,
    items: tl.tensor,
    scales: tl.tensor,
    parts: tl.tensor,
    statistics: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    window: tl.tensor,
    first_page: tl.tensor,
    heads: tl.tensor,
    span_count: tl.tensor,
    block_bytes: tl.tensor,
    SHARING: tl.constexpr,
    ROWS: tl.constexpr,
    DIMS: tl.constexpr,
    PAGE_BYTES: tl.constexpr,
    CAPPED: tl.constexpr,
) -> None:
    """Attends to one split of the context. The grid is tiles of tokens, KV heads and splits. A tile's rows
    are tokens by query heads."""
    wait_for_inputs()
    first_row, count = _find_tile(spans, span_count, tl.program_id(0), ROWS // SHARING)
    kv_head = tl.program_id(1)
    start = tl.load(positions + first_row)
    begin = tl.maximum(start + 1 - window, 0)
    end = start + count
    if (count == 0) | (begin >= end):
        return
    tokens = tl.arange(0, ROWS) // SHARING
    dims = tl.arange(0, DIMS)
    slots = tl.arange(0, BLOCK)
    live = tokens < count
    own = (start + tokens)[:, None]  # Each row's position.
    rows = (first_row + tokens).to(tl.int64) * heads + kv_head * SHARING + tl.arange(0, ROWS) % SHARING
    tile = tl.load(queries + rows[:, None] * DIMS + dims[None, :], live[:, None], 0.0)
    table = tl.load(table_starts + first_row)

    # An online softmax: `total` and `mixed` are relative to the highest score so far.
    peak = tl.full((ROWS,), -1e30, tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    mixed = tl.zeros((ROWS, DIMS), tl.float32)
    for block in range(begin // BLOCK, tl.cdiv(end, BLOCK)):
        page = _page(tables, table, block, first_page + kv_head, block_bytes, PAGE_BYTES)
        key_positions = slots + block * BLOCK
        stored = key_positions < end
        at = (
            items
            + tl.multiple_of(page // (2 if scales is None else 1), 16)
            + slots[:, None] * DIMS
            + dims[None, :]
        )
        scores = (
            dot(
                tile,
                tl.trans(tl.load(at, stored[:, None], 0.0).to(tl.float16)),
                tl.zeros((ROWS, BLOCK), tl.float32),
            )
            * scale
        )
        if scales is not None:
            scores *= tl.load(scales + page // 4 + BLOCK * DIMS // 2 + slots, stored, 0.0)[None, :]
        if CAPPED:
            scores = capped(scores, cap)
        visible = (key_positions[None, :] <= own) & (key_positions[None, :] > own - window)
        scores = tl.where(visible, scores, -float("inf"))  # [ROWS, BLOCK]
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp(scores - higher[:, None])
        rescale = tl.where(higher == peak, 1.0, tl.exp(peak - higher))
        values = tl.load(at + BLOCK * DIMS, stored[:, None], 0.0)
        if scales is not None:
            values = (
                values.to(tl.float32)
                * tl.load(scales + page // 4 + BLOCK * DIMS // 2 + BLOCK + slots, stored, 0.0)[:, None]
            )
            values = tl.clamp(values, -65504.0, 65504.0)
        mixed = dot(weights.to(tl.float16), values.to(tl.float16), mixed * rescale[:, None])
        peak = higher
        total = total * rescale + tl.sum(weights, 1)
    part = rows
    tl.store(parts + part[:, None] * DIMS + dims[None, :], mixed, live[:, None])
    tl.store(statistics + 2 * part, peak, live)
    tl.store(statistics + 2 * part + 1, total, live)


@triton.jit(do_not_specialize=["heads", "splits"])
def join_parts(
    parts: tl.tensor,
    statistics: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    window: tl.tensor,
    heads: tl.tensor,
    splits: tl.tensor,
    out_stride: tl.tensor,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    """Joins a row's parts in order, and normalizes the sum."""
    wait_for_inputs()
    row = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + row)
    if position < 0:
        return
    own = tl.program_id(1) * HEADS_IN_TILE + tl.arange(0, HEADS_IN_TILE)[:, None]
    dims = tl.arange(0, DIMS)[None, :]
    peak = tl.full((HEADS_IN_TILE, 1), -1e30, tl.float32)
    total = tl.zeros((HEADS_IN_TILE, 1), tl.float32)
    mixed = tl.zeros((HEADS_IN_TILE, DIMS), tl.float32)
    for split in range(splits):
        part = (row * heads + own) * splits + split
        part_peak = tl.load(statistics + 2 * part, own < heads, 0.0)
        higher = tl.maximum(peak, part_peak)
        earlier = tl.exp(peak - higher)
        later = tl.exp(part_peak - higher)
        mixed = mixed * earlier + tl.load(parts + part * DIMS + dims, own < heads, 0.0) * later
        peak = higher
        total = total * earlier + tl.load(statistics + 2 * part + 1, own < heads, 1.0) * later
    tl.store(out + row * out_stride + own * HEAD_DIM + dims, mixed / total, (own < heads) & (dims < HEAD_DIM))
