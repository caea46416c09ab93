"""`Program` on the CPU. It hands the graph to C++ once, so that a step costs one call and not hundreds."""

from collections import defaultdict
from collections.abc import Generator, Sequence
from dataclasses import astuple
from typing import Any

import numpy as np
from numpy.typing import NDArray

from elinvar.backend.base import (
    CacheShape,
    Floats,
    GroupShape,
    PackedMatrix,
    SampleRequest,
    SampleResult,
    Span,
    StateShape,
)
from elinvar.backend.cpu import _kernels, memory
from elinvar.backend.cpu.turns import SLICE_SECONDS, Turns
from elinvar.backend.graph import Graph, Node, Shape
from elinvar.backend.ops.exchanges import is_exchange
from elinvar.backend.weights import stored_outputs


class CpuProgram:
    def __init__(
        self, device: _kernels.Device, graph: Graph, shapes: Sequence[GroupShape], blocks: Sequence[int]
    ) -> None:
        self._program = _kernels.Program(device)
        self._turns: Turns | None = None
        self.pools = [self._add_pool(shape, count) for shape, count in zip(shapes, blocks, strict=True)]
        self._slots = self._assign_slots(graph)
        self._logits = self._slots[graph.output]
        self._exchanges = [node for node in graph.nodes if is_exchange(node)]
        for node in graph.nodes:
            self._add_node(node)

    def take_turns(self, turns: Turns) -> None:
        """From now on a step waits for its turn, and may give it up between any two operations."""
        self._turns = turns
        self._program.set_time_slice(SLICE_SECONDS)

    def step(
        self, spans: Sequence[Span], requests: Sequence[SampleRequest] = ()
    ) -> tuple[list[int], list[SampleResult]]:
        faults = self._run(spans)
        for node in self._exchanges:
            rows = self._exchange(node, sum(len(span.tokens) for span in spans))
            self._program.write(self._slots[node], np.ascontiguousarray(rows))
            faults = self._program.resume()
        return faults, self.sample(requests)

    def run_in_slices(self, spans: Sequence[Span]) -> Generator[None, None, None]:
        """Runs a model that has no cache, and yields between operations every few milliseconds."""
        self._program.set_time_slice(SLICE_SECONDS)
        self._take_turn()
        self._program.run(spans)
        while self._program.is_interrupted():
            yield
            self._take_turn()
            self._program.resume()

    def copy_block(self, group: int, source: int, target: int) -> None:
        pool = self.pools[group]
        pool[target] = pool[source]

    def read_block(self, group: int, block: int) -> NDArray[np.uint8]:
        return np.array(self.pools[group][block])

    def write_block(self, group: int, block: int, data: NDArray[np.uint8]) -> None:
        self.pools[group][block] = data

    def sample(self, requests: Sequence[SampleRequest]) -> list[SampleResult]:
        return self._program.sample(self._logits, requests)

    def logits(self) -> Floats:
        return self._program.read(self._logits)

    def set_logits(self, logits: Floats) -> None:
        self._program.replace(self._logits, logits)

    def _run(self, spans: Sequence[Span]) -> list[int]:
        self._take_turn()
        faults = self._program.run(spans)
        while self._program.is_interrupted():
            self._take_turn()
            faults = self._program.resume()
        return faults

    def _take_turn(self) -> None:
        if self._turns:
            self._turns.take()

    def _add_pool(self, shape: GroupShape, blocks: int) -> NDArray[np.uint8]:
        size = block_bytes(shape)
        pool = memory.reserve(blocks * size)
        if isinstance(shape, StateShape):
            self._program.add_state(pool, _kernels.StateShape(*astuple(shape)))
        else:
            self._program.add_cache(pool, *_layout(shape))
        return pool.reshape(blocks, size)

    def _assign_slots(self, graph: Graph) -> dict[Node, int]:
        """Gives each node a slot for its result. A slot is used again after its last reader, so all layers
        share a few warm buffers."""
        slots: dict[Node, int] = {}
        free: dict[Shape, list[int]] = defaultdict(list)
        for node, finished in graph.schedule():
            slots[node] = free[node.shape].pop() if free[node.shape] else self._program.add_slot(*node.shape)
            for source in finished:
                free[source.shape].append(slots[source])
        return slots

    def _add_node(self, node: Node) -> None:
        if is_exchange(node):
            self._program.add_pause()
            return
        inputs = {name: self._slots[source] for name, source in node.inputs.items() if source}
        attributes = {name: _bind(value) for name, value in node.attributes.items() if value is not None}
        self._program.add_node(node.op, self._slots[node], inputs, attributes)

    def _exchange(self, node: Node, tokens: int) -> Any:
        """Runs a node at which C++ has paused, and returns its rows."""
        collective = node.attributes["collective"]
        source = node.inputs.get("x")
        match node.op:
            case "receive":
                return collective.receive(tokens, node.width)
            case "all_gather" if source:
                return collective.all_gather(self._read(source), node.attributes["widths"])
            case "send" if source:
                rows = self._read(source)
                collective.send(rows)
                return rows
        raise ValueError(f"the CPU back end has no operation {node.op}")

    def _read(self, node: Node) -> Floats:
        return self._program.read(self._slots[node])


def block_bytes(shape: GroupShape) -> int:
    if isinstance(shape, StateShape):
        return _kernels.StateShape(*astuple(shape)).block_bytes()
    return _kernels.block_bytes(*_layout(shape))


def _layout(shape: CacheShape) -> tuple[_kernels.KvFormat, int, int, int, int]:
    return _kernels.KvFormat[shape.dtype], shape.layers, shape.kv_heads, shape.head_dim, shape.latent_dim


def _bind(attribute: Any) -> Any:
    """An attribute in the form that C++ takes."""
    if isinstance(attribute, list):
        return [_bind(item) for item in attribute]
    if isinstance(attribute, PackedMatrix):
        outputs = stored_outputs(attribute.outputs, attribute.gated)
        return _kernels.Matrix(attribute.data, attribute.format, outputs, attribute.inputs)
    return attribute
