"""Replays a decode step's hundreds of launches as one."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from elinvar.backend.cuda.batch import BatchShape

_T = TypeVar("_T")


class CudaGraphs:
    """One captured graph for each shape of batch."""

    def __init__(self) -> None:
        self.captured: dict[BatchShape, tuple[Any, object]] = {}
        self._address = 0
        self._memory: Any = None

    def run(self, shape: BatchShape, address: int, work: Callable[[], _T]) -> _T:
        """Replays `work`, which reads its batch at `address`. The result is valid until the next call."""
        if address != self._address:
            self.captured = {}
            self._address = address
            # All graphs work in the same memory, since only one runs at a time.
            self._memory = torch.cuda.graph_pool_handle()
        if shape not in self.captured:
            work()  # Compiling and uploading cannot be captured. Running a step twice changes nothing.
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=self._memory, capture_error_mode="thread_local"):
                self.captured[shape] = graph, work()
        graph, result = self.captured[shape]
        graph.replay()
        return cast(_T, result)
