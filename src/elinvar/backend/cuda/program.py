"""`Program` on a GPU. A step makes one copy to the device and one back."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from elinvar.backend.base import CacheShape, Floats, GroupShape, SampleRequest, SampleResult, Span
from elinvar.backend.cuda import sampler
from elinvar.backend.cuda.batch import BatchLists, BatchShape, Limits, TableLimits, arrange, is_decoding
from elinvar.backend.cuda.cache import Cache
from elinvar.backend.cuda.cuda_graphs import CudaGraphs
from elinvar.backend.cuda.ops.attention import tile_rows
from elinvar.backend.cuda.plan import Plan
from elinvar.backend.cuda.staging import Staging
from elinvar.backend.cuda.state import StatePool
from elinvar.backend.cuda.step import Constants, Step, Tensor, as_tensor
from elinvar.backend.graph import Graph
from elinvar.backend.ops.exchanges import is_exchange

_UNLIMITED = 1 << 24


class CudaProgram:
    def __init__(
        self, device: Any, graph: Graph, shapes: Sequence[GroupShape], blocks: Sequence[int]
    ) -> None:
        self._device = device
        self._plan = Plan(graph)
        self._limits = _find_limits(graph, blocks)
        self._tile_tokens = _tile_tokens(graph, shapes)
        self._caches = [
            Cache(shape, count, device) if isinstance(shape, CacheShape) else StatePool(shape, count, device)
            for shape, count in zip(shapes, blocks, strict=True)
        ]
        self.pools = [cache.memory for cache in self._caches]
        self._constants = Constants(device)
        self._staging = Staging(device)
        can_capture = device.type == "cuda" and not any(map(is_exchange, graph.nodes))
        self.cuda_graphs = CudaGraphs() if can_capture else None
        self._logits = as_tensor(np.empty((0, 1), np.float32), device)

    def step(
        self, spans: Sequence[Span], requests: Sequence[SampleRequest] = ()
    ) -> tuple[list[int], list[SampleResult]]:
        self._limits.check(spans)
        shape, lists = arrange(spans, self._tile_tokens)
        *placed, fields, request_lists = self._staging.send(*lists.flatten(), *sampler.encode(requests))
        run = partial(self._run, shape, BatchLists.unflatten(placed))
        if self.cuda_graphs and is_decoding(spans):
            logits, faults = self.cuda_graphs.run(shape, self._staging.words.data_ptr(), run)
        else:
            logits, faults = run()
        rows = len(spans) if is_decoding(spans) else logits.count  # Without the padding.
        self._logits = Tensor(logits.data[:rows], logits.width)
        results = sampler.sample(self._logits, requests, fields, request_lists)
        words = torch.cat([faults, results]).cpu().numpy()
        return np.flatnonzero(words[: shape.rows]).tolist(), sampler.decode(requests, words[shape.rows :])

    def sample(self, requests: Sequence[SampleRequest]) -> list[SampleResult]:
        if not requests:
            return []
        fields, request_lists = self._staging.send(*sampler.encode(requests))
        results = sampler.sample(self._logits, requests, fields, request_lists)
        return sampler.decode(requests, results.cpu().numpy())

    def copy_block(self, group: int, source: int, target: int) -> None:
        pool = self.pools[group]
        pool[target] = pool[source]

    def read_block(self, group: int, block: int) -> NDArray[np.uint8]:
        return np.array(self.pools[group][block].cpu().numpy())

    def write_block(self, group: int, block: int, data: NDArray[np.uint8]) -> None:
        self.pools[group][block].copy_(torch.tensor(data))

    def logits(self) -> Floats:
        return np.array(self._logits.data[:, : self._logits.width].cpu().numpy(), np.float32)

    def set_logits(self, logits: Floats) -> None:
        self._logits = as_tensor(logits, self._device)

    def _run(self, shape: BatchShape, lists: BatchLists) -> tuple[Tensor, Any]:
        """Launches every node's kernels. Returns the logits and the faults, both still on the device."""
        faults = torch.zeros(shape.rows, dtype=torch.int32, device=self._device)
        step = Step(self._device, shape, lists, self._caches, self._constants, faults)
        return self._plan.run(step), faults


def _find_limits(graph: Graph, blocks: Sequence[int]) -> Limits:
    embeddings = [node.attributes for node in graph.find("embed")]
    layers = [node.attributes for node in graph.find("attention")]
    return Limits(
        vocabulary=min((embed["table"].outputs for embed in embeddings), default=_UNLIMITED),
        positions=min(
            (embed["positions"].outputs for embed in embeddings if embed["positions"]), default=_UNLIMITED
        ),
        tables=[
            TableLimits(count, {layer["window"] for layer in layers if layer["group"] == group})
            for group, count in enumerate(blocks)
        ],
    )


def _tile_tokens(graph: Graph, shapes: Sequence[Any]) -> int:
    """The most tokens that fit a tile of attention in every layer."""
    layers = [node.attributes for node in graph.find("attention")]
    sharing = {layer["heads"] // shapes[layer["group"]].kv_heads for layer in layers}
    return min(tile_rows(heads) // heads for heads in {1, *sharing})
