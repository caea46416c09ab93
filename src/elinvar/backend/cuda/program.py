"""`AsyncProgram` on a GPU. Everything goes down one stream, so it runs in the order of its launches."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from elinvar.backend.base import (
    BLOCK_SIZE,
    AheadSpans,
    CacheShape,
    Capacity,
    Floats,
    GroupShape,
    Ids,
    SampleRequest,
    SampleResult,
    Span,
)
from elinvar.backend.cuda import sampler, staging
from elinvar.backend.cuda.batch import BatchLists, BatchShape, Columns, arrange, padding
from elinvar.backend.cuda.cache import Cache
from elinvar.backend.cuda.cuda_graphs import CudaGraphs
from elinvar.backend.cuda.limits import Limits
from elinvar.backend.cuda.links import PortLink, ShardLink, count_rows, link
from elinvar.backend.cuda.plan import Plan
from elinvar.backend.cuda.shapes import eager_shapes, graph_shapes
from elinvar.backend.cuda.state import StatePool
from elinvar.backend.cuda.step import Constants, Step, Tensor, as_tensor
from elinvar.backend.graph import Graph

# What a table may have beyond the context's blocks: room for drafts, or a recurrent group's snapshots.
_SPARE_TABLE_WORDS = 16


class _Pass(NamedTuple):
    """A forward pass that has been launched. It is valid until the next one is."""

    shape: BatchShape
    """Without padding, as are the others."""
    logits: Tensor
    faults: Any


class CudaProgram:
    def __init__(
        self, device: Any, graph: Graph, shapes: Sequence[GroupShape], blocks: Sequence[int]
    ) -> None:
        graph, self._link = link(graph, device)
        self._device = device
        self._plan = Plan(graph)
        self._output = graph.output.shape
        self._limits = Limits(graph, shapes, blocks)
        self._caches = [
            Cache(shape, count, device) if isinstance(shape, CacheShape) else StatePool(shape, count, device)
            for shape, count in zip(shapes, blocks, strict=True)
        ]
        self.pools = [cache.memory for cache in self._caches]
        self._constants = Constants(device)
        self.cuda_graphs: CudaGraphs | None = None
        no_faults = torch.zeros(0, dtype=torch.int32, device=device)
        no_logits = as_tensor(np.empty((0, 1), np.float32), device)
        self._nothing = self._last = _Pass(BatchShape(0, 0, 0), no_logits, no_faults)
        self._host_logits: Floats | None = None
        self._requests: Sequence[SampleRequest] = ()
        self._encoded = sampler.encode(())

    def warm_up(self, capacity: Capacity, only_largest: bool = False) -> None:
        """`only_largest` takes as much memory in less time."""
        graphed = graph_shapes(capacity, self._limits.takes_whole_texts)
        eager = eager_shapes(capacity)
        if only_largest:
            graphed = [*[shape for shape in graphed if shape.is_decoding][-1:], graphed[-1]]
            eager = eager[:1]
        if isinstance(self._link, PortLink):
            self._link.reserve(max(shape.rows for shape in (*graphed, *eager)))
        if isinstance(self._link, ShardLink):
            self._link.is_cut_off = True
        else:
            table_words = len(self._caches) * (capacity.context // BLOCK_SIZE + _SPARE_TABLE_WORDS)
            self.cuda_graphs = CudaGraphs(
                self._device, graphed, len(self._caches), table_words, self._forward
            )
        for shape in eager:
            self._rehearse(shape, capacity.samples and self._output.outputs_only)
        if isinstance(self._link, ShardLink):
            self._link.is_cut_off = False

    def step(
        self, spans: Sequence[Span], requests: Sequence[SampleRequest] = ()
    ) -> tuple[list[int], list[SampleResult]]:
        self.launch(spans)
        return self.collect(requests)

    def launch(self, spans: Sequence[Span]) -> None:
        self._launch(Columns.of(spans), None)

    def collect(
        self, requests: Sequence[SampleRequest], ahead: AheadSpans | None = None
    ) -> tuple[list[int], list[SampleResult]]:
        self._requests = requests
        self._encoded = sampler.encode(requests)
        return self._collect(ahead)

    def collect_again(self, ahead: AheadSpans | None) -> tuple[list[int], list[SampleResult]]:
        sampler.advance(self._encoded[0])
        return self._collect(ahead)

    def sample(self, requests: Sequence[SampleRequest]) -> list[SampleResult]:
        if not requests:
            return []
        results = self._sample(self._last.logits, *sampler.encode(requests))
        return sampler.decode(requests, staging.Download(results).wait())

    def copy_block(self, group: int, source: int, target: int) -> None:
        pool = self.pools[group]
        pool[target] = pool[source]

    def read_block(self, group: int, block: int) -> NDArray[np.uint8]:
        return np.array(self.pools[group][block].cpu().numpy())

    def write_block(self, group: int, block: int, data: NDArray[np.uint8]) -> None:
        self.pools[group][block].copy_(torch.tensor(data))

    def logits(self) -> Floats:
        if self._host_logits is None:
            logits = self._last.logits
            self._host_logits = logits.data[:, : logits.width].cpu().numpy()
        return np.array(self._host_logits, np.float32)

    def set_logits(self, logits: Floats) -> None:
        self._last = self._last._replace(logits=as_tensor(logits, self._device))
        self._host_logits = None

    def _collect(self, ahead: AheadSpans | None) -> tuple[list[int], list[SampleResult]]:
        shape, logits, faults = self._last
        requests = self._requests
        results = self._sample(logits, *self._encoded) if requests else faults[:0]
        download = staging.Download(torch.cat([faults, results]))
        if ahead:
            self._launch(Columns.ahead(ahead), sampler.tokens(results, len(requests)))
        words = download.wait()
        if isinstance(self._link, PortLink):
            self._link.download(shape)
        return words[: shape.rows].nonzero()[0].tolist(), sampler.decode(requests, words[shape.rows :])

    def _launch(self, columns: Columns, sampled: Any) -> None:
        """With `sampled`, the spans' tokens are indices into those on the device."""
        tables = self._limits.check(columns) if sampled is None else self._limits.check_ahead(columns)
        needed = columns.shape
        graphs = self.cuda_graphs
        shape = (graphs and graphs.find(needed)) or self._shape_without_graph(needed)
        words = arrange(columns, tables, shape)
        self._last = self._nothing  # Its memory is free for this pass.
        self._host_logits = None
        if isinstance(self._link, PortLink):
            if not graphs:
                self._link.reserve(shape.rows)
            self._link.upload()
        if graphs and shape in graphs.replays and len(words) <= len(graphs.words):
            self._send(words, graphs.words, shape, sampled)
            graphs.replays[shape]()
            logits, faults = graphs.result, graphs.faults
        else:
            logits, faults = self._run_eagerly(words, shape, sampled)
        logits = Tensor(logits.data[: count_rows(self._output, needed)], logits.width)
        self._last = _Pass(needed, logits, faults[: needed.rows])

    def _shape_without_graph(self, needed: BatchShape) -> BatchShape:
        """Decode steps are padded all the same, so that the interpreter meets padding too."""
        if not needed.is_decoding or isinstance(self._link, ShardLink) or self._limits.takes_whole_texts:
            return needed
        rows = 1 << (needed.rows - 1).bit_length()
        return BatchShape(rows, rows, rows)

    def _send(self, words: Ids, target: Any, shape: BatchShape, sampled: Any) -> None:
        staging.send_to(target, words)
        if sampled is not None:
            # Where sampling has failed, the token is negative, and the row's result is never read.
            tokens = target[: shape.rows]
            torch.clamp(sampled.index_select(0, tokens), 0, self._limits.vocabulary - 1, out=tokens)

    def _run_eagerly(self, words: Ids, shape: BatchShape, sampled: Any) -> tuple[Tensor, Any]:
        placed = torch.empty(len(words), dtype=torch.int32, device=self._device)
        faults = placed.new_empty(shape.rows)
        self._send(words, placed, shape, sampled)
        return self._forward(shape, placed, faults), faults

    def _forward(self, shape: BatchShape, words: Any, faults: Any) -> Tensor:
        """Launches every node's kernels."""
        lists = BatchLists.within(words, shape, len(self._caches))
        return self._plan.run(Step(self._device, shape, lists, self._caches, self._constants, faults.zero_()))

    def _sample(self, logits: Tensor, fields: Ids, lists: Ids) -> Any:
        """Launches the sampler. Returns its words, still on the device."""
        return sampler.sample(logits, fields, *staging.send((fields, lists), self._device))

    def _rehearse(self, shape: BatchShape, samples: bool) -> None:
        """Runs a step of padding, with every kind of sampling."""
        logits, faults = self._run_eagerly(padding(shape, len(self._caches)), shape, None)
        if samples:
            results = self._sample(logits, *sampler.encode(sampler.warm_up_requests() * shape.outputs))
            self._send(padding(shape, 0)[: shape.rows], faults, shape, results)
            staging.Download(torch.cat([faults, results])).wait()
