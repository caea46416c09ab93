"""One graph in C++. It is handed over once, so that a step costs one call and not hundreds."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import astuple
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from elinvar.backend.base import CacheShape, Floats, GroupShape, PackedMatrix, StateShape
from elinvar.backend.cpu import _kernels
from elinvar.backend.cpu.stages import Stage, plan_stages
from elinvar.backend.graph import Graph, Node, Shape
from elinvar.backend.ops.exchanges import is_exchange
from elinvar.backend.weights import stored_outputs


class CompiledGraph:
    def __init__(
        self,
        device: _kernels.Device,
        graph: Graph,
        shapes: Sequence[GroupShape],
        pools: Sequence[NDArray[np.uint8]],
    ) -> None:
        self.program = _kernels.Program(device)
        for shape, pool in zip(shapes, pools, strict=True):
            if isinstance(shape, StateShape):
                self.program.add_state(pool.ravel(), _kernels.StateShape(*astuple(shape)))
            else:
                self.program.add_cache(pool.ravel(), *_layout(shape))
        stages = plan_stages(graph)
        self._slots = self._assign_slots(stages, graph.output)
        self.logits = self._slots[graph.output]
        """The slot of the result."""
        self.exchanges = [node for node in graph.nodes if is_exchange(node)]
        """The nodes at which a run pauses."""
        for stage in stages:
            for node in stage:
                self._add_node(node, joins=node is not stage[0])

    def exchange(self, node: Node, tokens: int) -> None:
        """Runs a node at which C++ has paused."""
        self.program.write(self._slots[node], np.ascontiguousarray(self._exchanged_rows(node, tokens)))

    def _assign_slots(self, stages: list[Stage], output: Node) -> dict[Node, int]:
        """Gives each node a slot for its result. A slot is used again after its last reader, so all layers
        share a few warm buffers."""
        slots: dict[Node, int] = {}
        free: dict[Shape, list[int]] = defaultdict(list)
        schedule = Graph([node for stage in stages for node in stage], output).schedule()
        for stage in stages:
            finished: list[Node] = []
            for node, sources in islice(schedule, len(stage)):
                spare = free[node.shape]
                slots[node] = spare.pop() if spare else self.program.add_slot(*node.shape)
                finished += sources
            for source in finished:
                free[source.shape].append(slots[source])
        return slots

    def _add_node(self, node: Node, joins: bool) -> None:
        if is_exchange(node):
            self.program.add_pause()
            return
        inputs = {name: self._slots[source] for name, source in node.inputs.items() if source}
        attributes = {name: _bind(value) for name, value in node.attributes.items() if value is not None}
        if node.op == "linear":
            attributes["sites"] = _site_table(node.attributes["matrices"])
        self.program.add_node(node.op, self._slots[node], inputs, attributes, joins)

    def _exchanged_rows(self, node: Node, tokens: int) -> Any:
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
        return self.program.read(self._slots[node])


def block_bytes(shape: GroupShape) -> int:
    if isinstance(shape, StateShape):
        return _kernels.StateShape(*astuple(shape)).block_bytes()
    return _kernels.block_bytes(*_layout(shape))


def _layout(shape: CacheShape) -> tuple[_kernels.KvFormat, int, int, int, int]:
    return _kernels.KvFormat[shape.dtype], shape.layers, shape.kv_heads, shape.head_dim, shape.latent_dim


def _site_table(matrices: Sequence[PackedMatrix]) -> Floats:
    """Each site's matrix, id and outputs. Floats hold any of them exactly."""
    rows = [(index, *site) for index, matrix in enumerate(matrices) for site in matrix.sites]
    return np.array(rows, np.float32).ravel()


def _bind(attribute: Any) -> Any:
    """An attribute in the form that C++ takes."""
    if isinstance(attribute, list):
        return [_bind(item) for item in attribute]
    if isinstance(attribute, PackedMatrix):
        outputs = stored_outputs(attribute.outputs, attribute.gated)
        return _kernels.Matrix(attribute.data, attribute.format, outputs, attribute.inputs)
    return attribute
