"""Kernels over whole texts. Every tile starts at a fixed position of its own text, and reads no other's rows.

Tiles of a text's tokens are numbered from `first_row // ROWS + text` on. That needs no running sum, and
leaves at most one number unused after each text.
"""

import triton
import triton.language as tl

from elinvar.backend.cuda.kernels import spans as words
from elinvar.backend.cuda.kernels.primitives import dot, wait_for_inputs

# Scores are in units of log(2), so that a weight is a power of 2.
LOG2_E = tl.constexpr(1.4426950408889634)
# Below every score, and finite, so that a query may meet keys of which it sees none.
_NO_PEAK = tl.constexpr(-1e38)
_LARGEST_F16 = tl.constexpr(65504.0)


@triton.jit
def _rows_of(spans: tl.tensor, text: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A text's first row, and its length."""
    span = spans + text * words.WORDS
    return tl.load(span + words.FIRST_ROW), tl.load(span + words.COUNT)


@triton.jit
def _find_tile(
    spans: tl.tensor, tile_texts: tl.tensor, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's text, that text's first row and length, and the tile's first position.

    An unused tile has text 0, and lies beyond its end.
    """
    text = tl.load(tile_texts + tl.program_id(0))
    first_row, length = _rows_of(spans, text)
    return text, first_row, length, (tl.program_id(0) - first_row // ROWS - text) * ROWS


@triton.jit
def number_tiles(spans: tl.tensor, tile_texts: tl.tensor, ROWS: tl.constexpr) -> None:
    """Writes a text's index at the number of each of its tiles."""
    wait_for_inputs()
    text = tl.program_id(0)
    first_row, length = _rows_of(spans, text)
    for tile in range(tl.cdiv(length, ROWS)):
        tl.store(tile_texts + first_row // ROWS + text + tile, text)


@triton.jit
def _round_heads(
    source: tl.tensor,
    target: tl.tensor,
    weight: tl.tensor,
    angles: tl.tensor,
    epsilon: tl.tensor,
    COUNT: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROTATED: tl.constexpr,
    HEADS_IN_TILE: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    """Copies this program's share of `COUNT` heads, normalized if they have a weight, and rotated."""
    heads = tl.program_id(1) * HEADS_IN_TILE + tl.arange(0, HEADS_IN_TILE)[:, None]
    dims = tl.arange(0, DIMS)[None, :]
    inside = (heads < COUNT) & (dims < HEAD_DIM)
    own = tl.load(source + heads * HEAD_DIM + dims, inside, 0.0)
    if weight is not None:
        squares = tl.sum(own * own, 1)[:, None]
        scale = 1.0 / tl.sqrt(squares / HEAD_DIM + epsilon) + squares * 0.0  # NaN if the squares overflow.
        own *= scale * tl.load(weight + dims, dims < HEAD_DIM, 0.0)
    if angles is not None:
        HALF: tl.constexpr = ROTATED // 2
        rotates = dims < ROTATED
        partners = tl.where(dims < HALF, dims + HALF, dims - HALF)
        other = tl.load(source + heads * HEAD_DIM + partners, inside & rotates, 0.0)
        if weight is not None:
            other *= scale * tl.load(weight + partners, rotates, 0.0)
        waves = tl.where(dims < HALF, dims, dims - HALF)
        cosines = tl.load(angles + waves, rotates, 1.0)
        sines = tl.load(angles + HALF + waves, rotates, 0.0)
        own = own * cosines + other * tl.where(dims < HALF, -sines, sines)
    # An infinite key could score minus infinity, and so be left out unnoticed.
    own = tl.where(tl.abs(own) <= _LARGEST_F16, own, float("nan"))
    tl.store(target + heads * DIMS + dims, own.to(tl.float16), heads < COUNT)


@triton.jit
def prepare_heads(
    qkv: tl.tensor,
    angles: tl.tensor,
    query_weight: tl.tensor,
    key_weight: tl.tensor,
    prepared: tl.tensor,
    epsilon: tl.tensor,
    QKV_STRIDE: tl.constexpr,
    ANGLE_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROTATED: tl.constexpr,
    HEADS_IN_TILE: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    """Writes a token's queries, keys and values as float16, `[HEADS + 2 * KV_HEADS, DIMS]`."""
    wait_for_inputs()
    row = tl.program_id(0).to(tl.int64)
    source = qkv + row * QKV_STRIDE
    target = prepared + row * ((HEADS + 2 * KV_HEADS) * DIMS)
    if angles is not None:
        angles += row * ANGLE_STRIDE
    _round_heads(source, target, query_weight, angles, epsilon, HEADS, HEAD_DIM, ROTATED, HEADS_IN_TILE, DIMS)
    source += HEADS * HEAD_DIM
    target += HEADS * DIMS
    _round_heads(
        source, target, key_weight, angles, epsilon, KV_HEADS, HEAD_DIM, ROTATED, HEADS_IN_TILE, DIMS
    )
    source += KV_HEADS * HEAD_DIM
    target += KV_HEADS * DIMS
    _round_heads(source, target, None, None, epsilon, KV_HEADS, HEAD_DIM, ROTATED, HEADS_IN_TILE, DIMS)


@triton.jit
def attend_both_ways(
    prepared: tl.tensor,
    spans: tl.tensor,
    tile_texts: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    OUT_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    REACH: tl.constexpr,
    BIAS_REACH: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    """Attends for one tile of queries and one head. Without `tile_texts`, for each text's first token only.

    `scale` includes `LOG2_E`.
    """
    wait_for_inputs()
    if tile_texts is None:
        first_row, length = _rows_of(spans, tl.program_id(0))
        start = 0
        stop = tl.minimum(length, 1)
        out_row = tl.program_id(0)
    else:
        _, first_row, length, start = _find_tile(spans, tile_texts, ROWS)
        stop = tl.minimum(length, start + ROWS)
        out_row = first_row + start
    if start >= stop:
        return

    STRIDE: tl.constexpr = (HEADS + 2 * KV_HEADS) * DIMS
    head = tl.program_id(1)
    rows = tl.arange(0, ROWS)[:, None]
    slots = tl.arange(0, KEYS)
    dims = tl.arange(0, DIMS)[None, :]
    live = start + rows < stop
    first_query = prepared + (first_row + start).to(tl.int64) * STRIDE + head * DIMS
    queries = tl.load(first_query + rows * STRIDE + dims, live, 0.0)
    key_head = prepared + (HEADS + head // (HEADS // KV_HEADS)) * DIMS
    begin = 0
    end = length
    if REACH is not None:
        begin = tl.maximum(start - REACH, 0)
        end = tl.minimum(stop + REACH, length)

    # An online softmax: `total` and `mixed` are relative to the highest score so far.
    peak = tl.full((ROWS,), _NO_PEAK, tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    mixed = tl.zeros((ROWS, DIMS), tl.float32)
    for first_key in range(begin, end, KEYS):
        exists = first_key + slots < end
        at = key_head + (first_row + first_key).to(tl.int64) * STRIDE + (slots[:, None] * STRIDE + dims)
        keys = tl.load(at, exists[:, None], 0.0)
        scores = dot(queries, tl.trans(keys), tl.zeros((ROWS, KEYS), tl.float32))
        scores = tl.fma(scores, scale, tl.where(exists, 0.0, -float("inf"))[None, :])
        distances = first_key - start + (slots[None, :] - rows)
        if bias is not None:
            entries = tl.minimum(tl.maximum(distances, -BIAS_REACH), BIAS_REACH) + BIAS_REACH
            scores += tl.load(bias + head * (2 * BIAS_REACH + 1) + entries) * LOG2_E
        if REACH is not None:
            scores = tl.where(tl.abs(distances) <= REACH, scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - higher[:, None])
        decay = tl.exp2(peak - higher)
        values = tl.load(at + KV_HEADS * DIMS, exists[:, None], 0.0)
        mixed = dot(weights.to(tl.float16), values, mixed * decay[:, None])
        total = total * decay + tl.sum(weights, 1)
        peak = higher
    mixed *= (1.0 / total)[:, None]
    target = out + out_row.to(tl.int64) * OUT_STRIDE + head * HEAD_DIM
    tl.store(target + rows * OUT_STRIDE + dims, mixed, live & (dims < HEAD_DIM))


@triton.jit
def pool_rows(
    x: tl.tensor,
    spans: tl.tensor,
    out: tl.tensor,
    STRIDE: tl.constexpr,
    MODE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Pools some columns of one text. Every `ROWS`th position is added in order, and then those sums."""
    wait_for_inputs()
    text = tl.program_id(0)
    first_row, length = _rows_of(spans, text)
    if length == 0:
        return
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < STRIDE
    source = x + first_row.to(tl.int64) * STRIDE + columns
    if MODE == "first":
        pooled = tl.load(source, inside)
    elif MODE == "last":
        pooled = tl.load(source + (length - 1).to(tl.int64) * STRIDE, inside)
    else:
        begin = tl.load(spans + text * words.WORDS + words.UNPOOLED)
        sums = tl.zeros((ROWS, COLUMNS), tl.float32)
        peaks = tl.full((ROWS, COLUMNS), -float("inf"), tl.float32)
        for start in range(begin, length, ROWS):
            positions = start + tl.arange(0, ROWS)[:, None]
            exists = (positions < length) & inside[None, :]
            values = tl.load(source[None, :] + positions.to(tl.int64) * STRIDE, exists, 0.0)
            if MODE == "max":
                peaks = tl.where(exists, tl.maximum(peaks, values), peaks)
                sums += values * 0.0  # A maximum would drop a NaN.
            elif MODE == "weighted_mean":
                sums += values * (positions + 1).to(tl.float32)
            else:
                sums += values
        pooled = tl.sum(sums, 0)
        count = (length - begin).to(tl.float32)
        if MODE == "max":
            pooled += tl.max(peaks, 0)
        elif MODE == "weighted_mean":
            pooled /= count * (begin + 1 + length).to(tl.float32) * 0.5
        elif MODE == "mean_sqrt_len":
            pooled /= tl.sqrt(count)
        else:
            tl.static_assert(MODE == "mean")
            pooled /= count
    tl.store(out + text.to(tl.int64) * STRIDE + columns, pooled, inside)


@triton.jit
def add_types(
    x: tl.tensor,
    table: tl.tensor,
    spans: tl.tensor,
    tile_texts: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    HAS_SECOND: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Adds each token's type to some columns of one tile of tokens."""
    wait_for_inputs()
    text, first_row, length, start = _find_tile(spans, tile_texts, ROWS)
    if start >= length:
        return
    tokens = start + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (tokens < length) & (columns < WIDTH)
    at = (first_row + tokens).to(tl.int64) * STRIDE + columns
    pair_start = tl.load(spans + text * words.WORDS + words.PAIR_START)
    positions = tl.load(spans + text * words.WORDS + words.POSITION) + tokens
    first = tl.load(table + columns, columns < WIDTH)
    # A pair that the table has no type for ends as a numerical fault.
    second = tl.load(table + WIDTH + columns, columns < WIDTH) if HAS_SECOND else float("nan")
    types = tl.where((pair_start > 0) & (positions >= pair_start), second, first)
    tl.store(out + at, tl.load(x + at, inside) + types, inside)
