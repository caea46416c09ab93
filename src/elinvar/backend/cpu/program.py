"""`Program` on the CPU. Any number of weight sets and adapters share its caches."""

from collections.abc import Generator, Mapping, Sequence
from contextlib import AbstractContextManager

import numpy as np
from numpy.typing import NDArray

from elinvar.backend.base import Floats, GroupShape, SampleRequest, SampleResult, Span
from elinvar.backend.cpu import _kernels, memory
from elinvar.backend.cpu.adapter import pack_adapter
from elinvar.backend.cpu.compiled import CompiledGraph, block_bytes
from elinvar.backend.cpu.profile import Region, profiling
from elinvar.backend.cpu.turns import SLICE_SECONDS, Turns
from elinvar.backend.graph import Graph
from elinvar.backend.weights import Factors


class CpuProgram:
    """Another thread may add weights and adapters during a step, and drop those that no span names."""

    def __init__(
        self, device: _kernels.Device, graph: Graph, shapes: Sequence[GroupShape], blocks: Sequence[int]
    ) -> None:
        self.pools = [_pool(shape, count) for shape, count in zip(shapes, blocks, strict=True)]
        self._device = device
        self._shapes = shapes
        self._turns: Turns | None = None
        self._graphs: dict[str, CompiledGraph] = {}
        self._adapters: dict[str, _kernels.Adapter] = {}
        self._weights = ""
        """Those of the last run."""
        self.add_weights("", graph)

    def take_turns(self, turns: Turns) -> None:
        """From now on a step waits for its turn, and may give it up between any two operations."""
        self._turns = turns
        self._last.program.set_time_slice(SLICE_SECONDS)

    def add_weights(self, key: str, graph: Graph) -> None:
        """`graph` is the same model's, with the same sites."""
        compiled = CompiledGraph(self._device, graph, self._shapes, self.pools)
        if self._turns:
            compiled.program.set_time_slice(SLICE_SECONDS)
        self._graphs[key] = compiled

    def drop_weights(self, key: str) -> None:
        self._graphs.pop(key, None)

    def add_adapter(self, digest: str, sites: Mapping[int, Factors]) -> None:
        self._adapters[digest] = pack_adapter(sites)

    def drop_adapter(self, digest: str) -> None:
        self._adapters.pop(digest, None)

    def step(
        self, spans: Sequence[Span], requests: Sequence[SampleRequest] = ()
    ) -> tuple[list[int], list[SampleResult]]:
        self._weights = spans[0].variant.weights if spans else self._weights
        graph = self._last
        faults = self._run(graph.program, spans)
        for node in graph.exchanges:
            graph.exchange(node, sum(len(span.tokens) for span in spans))
            faults = graph.program.resume()
        return faults, self.sample(requests)

    def run_in_slices(self, spans: Sequence[Span]) -> Generator[None, None, None]:
        """Runs a model that has no cache, and yields between operations every few milliseconds."""
        program = self._last.program
        program.set_time_slice(SLICE_SECONDS)
        self._take_turn()
        program.run(spans)
        while program.is_interrupted():
            yield
            self._take_turn()
            program.resume()

    def copy_block(self, group: int, source: int, target: int) -> None:
        pool = self.pools[group]
        pool[target] = pool[source]

    def read_block(self, group: int, block: int) -> NDArray[np.uint8]:
        return np.array(self.pools[group][block])

    def write_block(self, group: int, block: int, data: NDArray[np.uint8]) -> None:
        self.pools[group][block] = data

    def sample(self, requests: Sequence[SampleRequest]) -> list[SampleResult]:
        return self._last.program.sample(self._last.logits, requests)

    def logits(self) -> Floats:
        return self._last.program.read(self._last.logits)

    def set_logits(self, logits: Floats) -> None:
        self._last.program.replace(self._last.logits, logits)

    def profiling(self, threads: int) -> AbstractContextManager[list[Region]]:
        return profiling(self._device, threads)

    @property
    def _last(self) -> CompiledGraph:
        return self._graphs[self._weights]

    def _run(self, program: _kernels.Program, spans: Sequence[Span]) -> list[int]:
        self._take_turn()
        faults = program.run(spans, self._adapters)
        while program.is_interrupted():
            self._take_turn()
            faults = program.resume()
        return faults

    def _take_turn(self) -> None:
        if self._turns:
            self._turns.take()


def _pool(shape: GroupShape, blocks: int) -> NDArray[np.uint8]:
    size = block_bytes(shape)
    return memory.reserve(blocks * size).reshape(blocks, size)
