"""What stands between a program's exchanges and their `Collective`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from elinvar.backend.base import Collective, DeviceRows
from elinvar.backend.cuda.batch import BatchShape
from elinvar.backend.graph import Graph, Node, Shape
from elinvar.backend.ops.exchanges import Port, is_exchange


class ShardLink:
    """While it is cut off, zeros arrive and nothing leaves. So each shard warms up by itself."""

    def __init__(self, collective: Collective, device: Any) -> None:
        self.is_cut_off = False
        self._collective = collective
        self._device = device

    def all_gather(self, rows: DeviceRows, widths: Sequence[int]) -> DeviceRows:
        if self.is_cut_off:
            return rows.new_zeros((len(rows), sum(widths)))
        return self._collective.all_gather(rows, widths)

    def send(self, rows: DeviceRows) -> None:
        if not self.is_cut_off:
            self._collective.send(rows)

    def receive(self, count: int, width: int) -> DeviceRows:
        if self.is_cut_off:
            return torch.zeros((count, width), device=self._device)
        return self._collective.receive(count, width)


class PortLink:
    """Keeps a `Port`'s rows at fixed addresses on the device, where a CUDA graph can reach them."""

    def __init__(self, port: Port, graph: Graph, device: Any) -> None:
        self._port = port
        self._device = device
        self._shapes = {node.op: node.shape for node in graph.find("send", "receive")}
        self._buffers: dict[str, Any] = {}

    def reserve(self, rows: int) -> None:
        """Moves the buffers, so it must not follow a capture."""
        self._buffers = {
            op: torch.zeros((rows, shape.width), device=self._device) for op, shape in self._shapes.items()
        }

    def upload(self) -> None:
        if "receive" in self._buffers:
            rows = self._port.rows
            self._buffers["receive"][: len(rows)].copy_(torch.tensor(rows))

    def download(self, batch: BatchShape) -> None:
        if "send" in self._buffers:
            count = count_rows(self._shapes["send"], batch)
            self._port.rows = np.array(self._buffers["send"][:count].cpu().numpy())

    def all_gather(self, rows: DeviceRows, widths: Sequence[int]) -> DeviceRows:
        return rows

    def send(self, rows: DeviceRows) -> None:
        self._buffers["send"][: len(rows)].copy_(rows)

    def receive(self, count: int, width: int) -> DeviceRows:
        return self._buffers["receive"][:count]


def link(graph: Graph, device: Any) -> tuple[Graph, ShardLink | PortLink | None]:
    """The graph with a link in place of its collective, if it has one."""
    collective = next((node.attributes["collective"] for node in graph.nodes if is_exchange(node)), None)
    if collective is None:
        return graph, None
    found = PortLink(collective, graph, device) if type(collective) is Port else ShardLink(collective, device)
    copies: dict[Node, Node] = {}
    for node in graph.nodes:
        inputs = {name: source and copies[source] for name, source in node.inputs.items()}
        attributes = {**node.attributes, "collective": found} if is_exchange(node) else node.attributes
        copies[node] = replace(node, inputs=inputs, attributes=attributes)
    return Graph(list(copies.values()), copies[graph.output]), found


def count_rows(shape: Shape, batch: BatchShape) -> int:
    return (batch.outputs if shape.outputs_only else batch.rows) * shape.fanout
