"""A depthwise convolution over each sequence's last tokens. The sum runs from the oldest tap to the newest.

The state is a ring of inputs, indexed by position. It is longer than the taps by the most drafts, so that a
rejected draft has overwritten nothing that is still needed. Only a span's first `TAPS - 1` tokens read it.
One program takes those and then writes the ring, and others take the later tokens, so nothing races.
"""

import triton
import triton.language as tl

from elinvar.backend.cuda.kernels import spans as words
from elinvar.backend.cuda.kernels.math import times_sigmoid
from elinvar.backend.cuda.kernels.primitives import wait_for_inputs

ROWS = tl.constexpr(4)
"""Tokens in a tile. With the usual three or four taps, one tile has all that read the ring."""

COLUMNS = tl.constexpr(512)
"""Four for each thread, so that a row of weights is laid out as a row of inputs is."""


@triton.jit
def _inputs(x: tl.tensor, mask: tl.tensor, CHANNELS: tl.constexpr, GATED: tl.constexpr) -> tl.tensor:
    inputs = tl.load(x, mask, 0.0)
    if GATED:
        inputs *= tl.load(x + 2 * CHANNELS, mask, 0.0)
    return inputs


@triton.jit
def _remembered(
    ring: tl.tensor, positions: tl.tensor, mask: tl.tensor, RING_ROWS: tl.constexpr, RING_STRIDE: tl.constexpr
) -> tl.tensor:
    """The inputs at `positions`, which are 0 before the sequence."""
    return tl.load(ring + tl.maximum(positions, 0) % RING_ROWS * RING_STRIDE, mask & (positions >= 0), 0.0)


@triton.jit(do_not_specialize=["row_count", "span_count"])
def convolve(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    spans: tl.tensor,
    positions: tl.tensor,
    table_starts: tl.tensor,
    tables: tl.tensor,
    rings: tl.tensor,
    out: tl.tensor,
    faults: tl.tensor,
    row_count: tl.tensor,
    span_count: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    GATED: tl.constexpr,
    STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    BLOCK_WORDS: tl.constexpr,
    RING_ROWS: tl.constexpr,
    RING_STRIDE: tl.constexpr,
) -> None:
    """The first `span_count` programs of axis 0 take a span's start each, and the rest a tile of rows."""
    wait_for_inputs()
    channels = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = channels < CHANNELS
    tile = tl.arange(0, ROWS)[:, None]
    x += channels
    rings += channels

    has_span = tl.program_id(0) < span_count
    span = spans + tl.program_id(0) * words.WORDS
    first_row = tl.load(span + words.FIRST_ROW, has_span, (tl.program_id(0) - span_count) * ROWS)
    count = tl.load(span + words.COUNT, has_span, 0)
    position = tl.load(span + words.POSITION, has_span, 0)
    table = tables + tl.load(table_starts + first_row, count > 0, 0)
    source = rings + tl.load(table, position > 0, 0).to(tl.int64) * BLOCK_WORDS

    for start in range(0, tl.where(has_span, tl.minimum(count, TAPS - 1), 1), ROWS):
        rows = (first_row + start + tile).to(tl.int64)
        tokens = tl.where(has_span, start, TAPS) + tile  # In a tile of rows, none reads the ring.
        # A row is in the span of an earlier one if both have the same table.
        is_later = (rows >= TAPS - 1) & (rows < tl.where(has_span, 0, row_count))
        is_later &= tl.load(positions + rows, is_later, -1) >= 0
        own_table = tl.load(table_starts + rows, is_later, 0)
        is_later &= own_table == tl.load(table_starts + rows - (TAPS - 1), is_later, 0)
        mask = inside & (is_later | (tokens < tl.minimum(count, TAPS - 1)))

        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        if bias is not None:
            total += tl.load(bias + channels, inside, 0.0)
        for tap in tl.static_range(TAPS):
            back = TAPS - 1 - tap
            is_old = tokens < back
            inputs = _inputs(x + (rows - back) * STRIDE, mask & ~is_old, CHANNELS, GATED)
            if tap < TAPS - 1:
                old = _remembered(source, position + tokens - back, mask & is_old, RING_ROWS, RING_STRIDE)
                inputs = tl.where(is_old, old, inputs)
            total = tl.fma(inputs, tl.load(weight + tap * CHANNELS + channels, inside, 0.0), total)
        if GATED:
            total *= tl.load(x + rows * STRIDE + CHANNELS, mask, 0.0)
        else:
            total = times_sigmoid(total, total)
        tl.store(out + rows * OUT_STRIDE + channels, total, mask)
        tl.store(faults + rows, 1, tl.sum(inputs * 0.0, 1, keep_dims=True) != 0.0)

    if count > 0:
        checkpoints = tables + tl.load(span + words.CHECKPOINTS)
        checkpoint_count = tl.load(span + words.CHECKPOINT_COUNT)
        drafts = tl.load(span + words.DRAFTS)
        # The snapshots, then the target.
        for index in range(checkpoint_count + 1):
            tl.debug_barrier()  # The block may be the source, which other threads have read.
            target = rings + tl.load(table + 1 + index).to(tl.int64) * BLOCK_WORDS
            is_snapshot = index < checkpoint_count
            end = tl.load(checkpoints + index, is_snapshot, position + count)
            needed = TAPS - 1 + tl.where(is_snapshot, 0, drafts)
            for start in range(tl.maximum(end - needed, 0), end, ROWS):
                kept = start + tile
                mask = inside & (kept < end)
                is_old = kept < position
                rows = (first_row + kept - position).to(tl.int64)
                inputs = _inputs(x + rows * STRIDE, mask & ~is_old, CHANNELS, GATED)
                old = _remembered(source, kept, mask & is_old, RING_ROWS, RING_STRIDE)
                tl.store(target + kept % RING_ROWS * RING_STRIDE, tl.where(is_old, old, inputs), mask)
