"""Replays a step's hundreds of launches as one."""

import gc
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch

from elinvar.backend.cuda import staging
from elinvar.backend.cuda.batch import BatchShape, count_words, padding
from elinvar.backend.cuda.step import Tensor

Forward: TypeAlias = Callable[[BatchShape, Any, Any], Tensor]
"""Launches a pass, given its batch's words and a place for its faults."""

# Tables that take more than this run without a graph. Such a step takes far longer than its launches.
_MOST_TABLE_WORDS = 1 << 23


class CudaGraphs:
    """A graph for each of some shapes. All read and write the same buffers, and work in the same memory."""

    def __init__(
        self, device: Any, shapes: Sequence[BatchShape], groups: int, table_words: int, forward: Forward
    ) -> None:
        """`table_words` is the most that one span has. Only padding runs, so no cache or state changes."""
        self._shapes = shapes
        most = BatchShape(*map(max, zip(*shapes, strict=True)))
        size = count_words(most, groups, min(most.spans * table_words, _MOST_TABLE_WORDS))
        self.words = torch.zeros(size, dtype=torch.int32, device=device)
        self.faults = torch.zeros(most.rows, dtype=torch.int32, device=device)
        # Compiling and uploading constants cannot be captured, so each shape runs plainly first.
        counts = []
        for shape in shapes:
            staging.send_to(self.words, padding(shape, groups))
            result = forward(shape, self.words, self.faults[: shape.rows])
            counts.append(result.count)
        self.result = Tensor(result.data.new_empty((max(counts), result.stride)), result.width)
        del result
        # The largest go first, so that the others fit the memory that those have taken.
        falling = sorted(shapes, reverse=True)
        replays = capture([partial(self._run, forward, shape) for shape in falling])
        self.replays = dict(zip(falling, replays, strict=True))

    def find(self, needed: BatchShape) -> BatchShape | None:
        """The smallest shape to which a batch can be padded."""
        is_decoding = needed.is_decoding
        for shape in self._shapes:
            if shape.rows >= needed.rows and shape.is_decoding == is_decoding and shape.holds(needed):
                return shape
        return None

    def _run(self, forward: Forward, shape: BatchShape) -> None:
        # The result is copied, since each graph would otherwise keep logits of its own.
        result = forward(shape, self.words, self.faults[: shape.rows])
        self.result.data[: result.count].copy_(result.data)


def capture(works: Sequence[Callable[[], None]]) -> list[Callable[[], None]]:
    """For each function, one that replays its launches. Only one may run at a time."""
    pool = torch.cuda.graph_pool_handle()
    graphs = [torch.cuda.CUDAGraph() for _ in works]
    # Freeing another program's graphs in the middle of a capture would end it.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        for graph, work in zip(graphs, works, strict=True):
            with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
                work()
    finally:
        if was_collecting:
            gc.enable()
    return [graph.replay for graph in graphs]
