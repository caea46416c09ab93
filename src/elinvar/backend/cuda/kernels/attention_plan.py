"""Divides a step's attention into tasks, on the device, so that no grid depends on a context's length.

A task is a tile of one span's tokens, and a range of positions. Most have all that their tokens see.
A span of a single tile would leave the chip idle, so it is spread: it gets a task for each split of its
context. Each of those leaves a part for each token, and a join says where a span's parts are.
"""

import triton
import triton.language as tl

from elinvar.backend.cuda.kernels import spans as span_words
from elinvar.backend.cuda.kernels.primitives import wait_for_inputs

# The words of a task, and of a join.
TOKENS = tl.constexpr(0)  # 0 after the last task, and in the join of a span that is not spread.
OUT_ROW = tl.constexpr(1)
PART = tl.constexpr(2)  # The first, or -1. A span's lie as `[splits, tokens]`.
QUERY_ROW = tl.constexpr(3)
POSITION = tl.constexpr(4)
TABLE = tl.constexpr(5)
BEGIN = tl.constexpr(6)
END = tl.constexpr(7)
SPLITS = tl.constexpr(3)  # A join has this in place of the last five.
WORDS = tl.constexpr(8)

_SHORT_SPLITS_END = tl.constexpr(4)  # In long splits.
_RUN = tl.constexpr(128)
_LEVELS = tl.constexpr(16)


@triton.jit
def starts_split(position: tl.tensor, SPLIT: tl.constexpr, LONG_SPLIT: tl.constexpr) -> tl.tensor:
    is_near = position < _SHORT_SPLITS_END * LONG_SPLIT
    return (position % LONG_SPLIT == 0) | (is_near & (position % SPLIT == 0))


@triton.jit
def _split_of(position: tl.tensor, SPLIT: tl.constexpr, LONG_SPLIT: tl.constexpr) -> tl.tensor:
    near = tl.minimum(position, _SHORT_SPLITS_END * LONG_SPLIT)
    return near // SPLIT + (position - near) // LONG_SPLIT


@triton.jit
def _start_of(split: tl.tensor, SPLIT: tl.constexpr, LONG_SPLIT: tl.constexpr) -> tl.tensor:
    short = tl.minimum(split, _SHORT_SPLITS_END * LONG_SPLIT // SPLIT)
    return short * SPLIT + (split - short) * LONG_SPLIT


@triton.jit
def _outputs_before(row: tl.tensor, output_rows: tl.tensor, outputs: tl.tensor) -> tl.tensor:
    """A binary search. The output rows rise, and zeros after them are padding."""
    found = row * 0
    width = outputs
    while width > 0:
        half = (width + 1) // 2
        last = found + half - 1
        its_row = tl.load(output_rows + last, last < outputs, 0)
        is_before = (its_row < row) & ((its_row > 0) | (last == 0))
        found = tl.where(is_before, found + half, found)
        width -= half
    return found


@triton.jit
def _attending(
    spans: tl.tensor, span: tl.tensor, exists: tl.tensor, output_rows: tl.tensor, outputs: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The number of a span's tokens that attend; and the first one's position, row and row of the result."""
    words = spans + span * span_words.WORDS
    row = tl.load(words + span_words.FIRST_ROW, exists, 0)
    count = tl.load(words + span_words.COUNT, exists, 0)
    position = tl.load(words + span_words.POSITION, exists, 0)
    out_row = row
    tokens = count
    if output_rows is not None:
        out_row = _outputs_before(row, output_rows, outputs)
        tokens = _outputs_before(row + count, output_rows, outputs) - out_row
    return tokens, position + count - tokens, row + count - tokens, out_row


@triton.jit
def _splits_to_spread(
    tokens: tl.tensor,
    position: tl.tensor,
    window: tl.tensor,
    tile_tokens: tl.tensor,
    SPLIT: tl.constexpr,
    LONG_SPLIT: tl.constexpr,
) -> tl.tensor:
    """The number of splits that a span sees, or 0 unless it is a single tile."""
    first = _split_of(tl.maximum(position + 1 - window, 0), SPLIT, LONG_SPLIT)
    last = _split_of(position + tokens - 1, SPLIT, LONG_SPLIT)
    return tl.where((tokens > 0) & (tokens <= tile_tokens), last - first + 1, 0)


@triton.jit(do_not_specialize=["outputs", "window", "tile_tokens", "capacity", "workers"])
def plan_tasks(
    spans: tl.tensor,
    table_starts: tl.tensor,
    output_rows: tl.tensor,
    tasks: tl.tensor,
    joins: tl.tensor,
    outputs: tl.tensor,
    window: tl.tensor,
    tile_tokens: tl.tensor,
    capacity: tl.tensor,
    workers: tl.tensor,
    SPLIT: tl.constexpr,
    LONG_SPLIT: tl.constexpr,
    OUTPUT_QUERIES: tl.constexpr,
) -> None:
    """A program lists one span's tasks. With `output_rows` only those rows attend, and with
    `OUTPUT_QUERIES` only they have queries. The list ends with an empty task for each of the `workers`."""
    wait_for_inputs()
    own = tl.program_id(0)
    span_count = tl.num_programs(0)

    # The longest contexts come first: spans are spread if they have more splits than a threshold, which
    # is the lowest power of 4 at which their parts fit the `capacity`.
    thresholds = 1 << 2 * tl.arange(0, _LEVELS)
    all_parts = tl.zeros((_LEVELS,), tl.int32)
    earlier_parts = tl.zeros((_LEVELS,), tl.int32)
    earlier_tasks = tl.zeros((_LEVELS,), tl.int32)
    for first_span in range(0, span_count, _RUN):
        others = first_span + tl.arange(0, _RUN)[None, :]
        counts, starts, _, _ = _attending(spans, others, others < span_count, output_rows, outputs)
        lengths = _splits_to_spread(counts, starts, window, tile_tokens, SPLIT, LONG_SPLIT)
        are_spread = lengths > thresholds[:, None]  # [_LEVELS, _RUN]
        their_parts = tl.where(are_spread, lengths * counts, 0)
        their_tasks = tl.where(are_spread, lengths, (counts + tile_tokens - 1) // tile_tokens)
        all_parts += tl.sum(their_parts, 1)
        earlier_parts += tl.sum(tl.where(others < own, their_parts, 0), 1)
        earlier_tasks += tl.sum(tl.where(others < own, their_tasks, 0), 1)
    threshold = tl.min(tl.where(all_parts <= capacity, thresholds, 1 << 30))
    first_part = tl.sum(tl.where(thresholds == threshold, earlier_parts, 0))
    tasks += tl.sum(tl.where(thresholds == threshold, earlier_tasks, 0)) * WORDS

    tokens, position, row, out_row = _attending(spans, own, own < span_count, output_rows, outputs)
    table = tl.load(table_starts + row, tokens > 0, 0)
    query_row = out_row if OUTPUT_QUERIES else row
    splits = _splits_to_spread(tokens, position, window, tile_tokens, SPLIT, LONG_SPLIT)
    is_spread = splits > threshold
    join = joins + own * WORDS
    tl.store(join + TOKENS, tl.where(is_spread, tokens, 0))
    tl.store(join + OUT_ROW, out_row)
    tl.store(join + PART, first_part)
    tl.store(join + SPLITS, splits)

    count = tl.where(is_spread, splits, (tokens + tile_tokens - 1) // tile_tokens)
    listed = tl.where(own == span_count - 1, count + workers, count)
    for first_task in range(0, listed, _RUN):
        index = first_task + tl.arange(0, _RUN)
        # Later tiles take longer, so they start first.
        skipped = tl.where(is_spread, 0, (count - 1 - index) * tile_tokens)
        taken = tl.minimum(tokens - skipped, tile_tokens)
        begin = tl.maximum(position + skipped + 1 - window, 0)
        end = position + skipped + taken
        split = _split_of(begin, SPLIT, LONG_SPLIT) + index
        begin = tl.where(is_spread, tl.maximum(begin, _start_of(split, SPLIT, LONG_SPLIT)), begin)
        end = tl.where(is_spread, tl.minimum(end, _start_of(split + 1, SPLIT, LONG_SPLIT)), end)
        task = tasks + index * WORDS
        exists = index < count
        tl.store(task + TOKENS, tl.where(exists, taken, 0), index < listed)
        tl.store(task + QUERY_ROW, query_row + skipped, exists)
        tl.store(task + OUT_ROW, out_row + skipped, exists)
        tl.store(task + PART, tl.where(is_spread, first_part + index * tokens, -1), exists)
        tl.store(task + POSITION, position + skipped, exists)
        tl.store(task + TABLE, table, exists)
        tl.store(task + BEGIN, begin, exists)
        tl.store(task + END, end, exists)
