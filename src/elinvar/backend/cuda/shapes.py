"""The shapes of batch that a program prepares for at start-up."""

from collections.abc import Iterator

from elinvar.backend.base import Capacity
from elinvar.backend.cuda.batch import BatchShape

# From about here on a step takes the device longer than its launches take Python.
_LARGEST_MIXED_ROWS = 512
_SMALLEST_MIXED_ROWS = 16


def graph_shapes(capacity: Capacity, takes_whole_texts: bool) -> list[BatchShape]:
    """Those that get a CUDA graph: for decode steps, and then for small steps of any kind. Both rise."""
    decoding = [] if takes_whole_texts else [BatchShape(rows, rows, rows) for rows in _sizes(capacity.spans)]
    # A row more than outputs and spans tells the operations that these are not decode steps.
    outputs = min(capacity.outputs, max(capacity.spans, _SMALLEST_MIXED_ROWS))
    most_rows = max(_SMALLEST_MIXED_ROWS, min(capacity.rows + 1, _LARGEST_MIXED_ROWS))
    return decoding + [
        BatchShape(rows, min(rows - 1, outputs), min(rows - 1, capacity.spans))
        for rows in _sizes(most_rows)
        if rows >= _SMALLEST_MIXED_ROWS
    ]


def eager_shapes(capacity: Capacity) -> list[BatchShape]:
    """The largest step, and then enough others to meet every kernel that a batch's size may choose."""
    shapes = []
    rows = capacity.rows
    while rows:
        shapes.append(BatchShape(rows, min(rows, capacity.outputs), min(rows, capacity.spans)))
        shapes.append(BatchShape(rows, 1, 1))
        rows = (rows - 1) // 2
    return shapes


def _sizes(largest: int) -> Iterator[int]:
    """1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 160, ...: from 64 on at most a third of a batch is padding."""
    size = 1
    while size < largest:
        yield size
        size += min(size, 16) if size < 64 else max(32, (1 << size.bit_length()) // 8)
    yield largest
