"""What attention does to single heads: it prepares queries, stores keys and values in the pages that
cache.py describes, and gates results."""

import triton
import triton.language as tl

from elinvar.backend.base import BLOCK_SIZE
from elinvar.backend.cuda.kernels.math import inverse_rms, times_sigmoid
from elinvar.backend.cuda.kernels.primitives import wait_for_inputs

BLOCK = tl.constexpr(BLOCK_SIZE)
_LARGEST_F16 = tl.constexpr(65504.0)


@triton.jit
def _load_heads(
    heads: tl.tensor,
    exists: tl.tensor,
    weight: tl.tensor,
    angles: tl.tensor,
    angle_rows: tl.tensor,
    epsilon: tl.tensor,
    DIM: tl.constexpr,
    DIMS: tl.constexpr,
    ROTATED: tl.constexpr,
) -> tl.tensor:
    """Loads heads as `[heads, DIMS]`, normalized if they have a weight, and rotated if they have angles."""
    dims = tl.arange(0, DIMS)[None, :]
    own = tl.load(heads + dims, exists & (dims < DIM), 0.0)
    if angles is not None:
        rotates = exists & (dims < ROTATED)
        partners = (dims + ROTATED // 2) % ROTATED
        other = tl.load(heads + partners, rotates, 0.0)
        waves = angles + angle_rows + dims % (ROTATED // 2)
        cosines = tl.load(waves, rotates, 1.0)
        sines = tl.load(waves + ROTATED // 2, rotates, 0.0)
    if weight is not None:
        # Loaded in the shape of the heads, they get the same layout, and no thread waits for another.
        weights = weight + tl.zeros(own.shape, tl.int32)
        scale = inverse_rms(tl.sum(own * own, 1)[:, None], DIM, epsilon)
        own *= scale * tl.load(weights + dims, exists & (dims < DIM), 0.0)
        if angles is not None:
            other *= scale * tl.load(weights + partners, rotates, 0.0)
    if angles is not None:
        own = own * cosines + other * tl.where(dims < ROTATED // 2, -sines, sines)
    return own


@triton.jit
def _store(
    items: tl.tensor,
    scales: tl.tensor,
    start: tl.tensor,
    scale_start: tl.tensor,
    heads: tl.tensor,
    exists: tl.tensor,
) -> None:
    """Rounds heads to the cache's type. Their places, and those of their scales, are in items and floats."""
    at = items + start + tl.arange(0, heads.shape[1])[None, :]
    if scales is None:
        tl.store(at, heads.to(tl.float16), exists)
    else:
        largest = tl.maximum(tl.max(tl.abs(heads), 1), 1e-30) + tl.sum(heads * 0.0, 1)
        scale = largest[:, None] / 127.0
        tl.store(scales + scale_start, scale, exists)
        tl.store(at, tl.floor(heads / scale + 0.5).to(tl.int8), exists)


@triton.jit(do_not_specialize=["position_period", "rows", "first_page", "block_pages"])
def store_heads(
    qkv: tl.tensor,
    angles: tl.tensor,
    query_weight: tl.tensor,
    key_weight: tl.tensor,
    value_weight: tl.tensor,
    output_rows: tl.tensor,
    positions: tl.tensor,
    table_starts: tl.tensor,
    tables: tl.tensor,
    items: tl.tensor,
    scales: tl.tensor,
    queries: tl.tensor,
    faults: tl.tensor,
    scale: tl.tensor,
    epsilon: tl.tensor,
    position_beta: tl.tensor,
    position_period: tl.tensor,
    rows: tl.tensor,
    first_page: tl.tensor,
    block_pages: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    KEY_DIMS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    VALUE_DIMS: tl.constexpr,
    LATENT: tl.constexpr,
    PAGE_ITEMS: tl.constexpr,
    QKV_STRIDE: tl.constexpr,
    QUERY_STRIDE: tl.constexpr,
    KEY_START: tl.constexpr,
    VALUE_START: tl.constexpr,
    ANGLE_STRIDE: tl.constexpr,
    ROTATED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A program takes `TILE` heads, counted through all rows: queries in the first programs, and keys
    with their values in the rest. With `output_rows`, `qkv` has only those rows, and only queries."""
    wait_for_inputs()
    query_programs = (rows * HEADS + TILE - 1) // TILE
    if tl.program_id(0) < query_programs:
        own = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
        exists = own < rows * HEADS
        token = own // HEADS
        heads = qkv + token.to(tl.int64) * QKV_STRIDE + own % HEADS * QUERY_STRIDE
        if output_rows is not None:
            token = tl.load(output_rows + token, exists, 0)
        rotated = _load_heads(
            heads, exists, query_weight, angles, token * ANGLE_STRIDE, epsilon, KEY_DIM, KEY_DIMS, ROTATED
        )
        factor = scale
        if position_beta is not None:
            periods = tl.maximum(tl.load(positions + token, exists, 0), 0) // position_period
            factor = scale * (1.0 + position_beta * tl.log(1.0 + periods.to(tl.float32)))
        at = queries + own.to(tl.int64) * (KEY_DIMS + LATENT * VALUE_DIMS)
        tl.store(at + tl.arange(0, KEY_DIMS)[None, :], (rotated * factor).to(tl.float16), exists)
        if LATENT:
            latent = _load_heads(heads + KEY_DIM, exists, None, None, 0, epsilon, VALUE_DIM, VALUE_DIMS, 0)
            at += KEY_DIMS
            tl.store(at + tl.arange(0, VALUE_DIMS)[None, :], (latent * factor).to(tl.float16), exists)
    elif KEY_START is not None:
        pair = (tl.program_id(0) - query_programs) * TILE + tl.arange(0, TILE)[:, None]
        inside = pair < rows * KV_HEADS
        row = pair // KV_HEADS
        kv_head = pair % KV_HEADS
        position = tl.load(positions + row, inside, -1)
        table = tl.load(table_starts + row, inside, 0)
        first = qkv + row.to(tl.int64) * QKV_STRIDE + kv_head * (KEY_DIM + LATENT * VALUE_DIM)
        keys = _load_heads(
            first + KEY_START,
            inside,
            key_weight,
            angles,
            row * ANGLE_STRIDE,
            epsilon,
            KEY_DIM,
            KEY_DIMS,
            ROTATED,
        )
        values = _load_heads(
            first + VALUE_START, inside, value_weight, None, 0, epsilon, VALUE_DIM, VALUE_DIMS, 0
        )
        is_token = position >= 0
        block = tl.load(tables + table + position // BLOCK, is_token, 0)

        LARGEST: tl.constexpr = _LARGEST_F16 if scales is None else 3e38
        keys_fit = tl.min((tl.abs(keys) <= LARGEST).to(tl.int32), 1)
        values_fit = tl.min((tl.abs(values) <= LARGEST).to(tl.int32), 1)
        fits = (keys_fit & values_fit)[:, None] > 0
        tl.store(faults + row, 1, is_token & ~fits)
        # Only the key keeps a fault: masked scores are selected away, but masked values are multiplied by 0.
        keys = tl.where(fits, keys, float("nan"))
        values = tl.where(fits, values, 0.0)
        if scales is not None:
            values = tl.clamp(values, -_LARGEST_F16, _LARGEST_F16)  # They are multiplied as f16.

        page = (block.to(tl.int64) * block_pages + first_page + kv_head) * PAGE_ITEMS
        slot = position % BLOCK
        key_scale = (page + BLOCK * (KEY_DIMS + VALUE_DIMS)) // 4 + slot
        _store(items, scales, page + slot * KEY_DIMS, key_scale, keys, is_token)
        _store(
            items, scales, page + BLOCK * KEY_DIMS + slot * VALUE_DIMS, key_scale + BLOCK, values, is_token
        )


@triton.jit
def gate_heads(
    mixed: tl.tensor,
    qkv: tl.tensor,
    output_rows: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    STRIDE: tl.constexpr,
    QKV_STRIDE: tl.constexpr,
    GATE_START: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Multiplies `TILE` columns of a row by the sigmoids of their gates. With a `GATE_STRIDE` of 1, a head
    has one gate. With `output_rows`, only `qkv` has every row."""
    wait_for_inputs()
    row = tl.program_id(0).to(tl.int64)
    qkv_row = row if output_rows is None else tl.load(output_rows + row).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = columns < HEADS * DIM
    places = columns // DIM if GATE_STRIDE == 1 else columns // DIM * GATE_STRIDE + columns % DIM
    gates = tl.load(qkv + qkv_row * QKV_STRIDE + GATE_START + places, inside, 0.0)
    gated = times_sigmoid(tl.load(mixed + row * STRIDE + columns, inside, 0.0), gates)
    tl.store(out + row * STRIDE + columns, gated.to(out.dtype.element_ty), inside)
