"""Operations that move rows between the processes of a split model."""

from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

from elinvar.backend.graph import Node, Rows, Shape
from elinvar.backend.ops.recorder import Recorder

DeviceRows: TypeAlias = Any
"""Rows of float32 where the back end keeps them: a NumPy array or a tensor."""


class Collective(Protocol):
    """One rank's link to the others of its model. Values only travel: no sum crosses a rank."""

    def all_gather(self, rows: DeviceRows, widths: Sequence[int]) -> DeviceRows:
        """Joins the columns of the stage's ranks, in their order."""

    def send(self, rows: DeviceRows) -> None:
        """Sends to the next stage. It may return before the rows have arrived."""

    def receive(self, count: int, width: int) -> DeviceRows:
        """Receives from the stage before."""


class Port:
    """A `Collective` whose other end is the caller, who sets `rows` before a step or reads them after it."""

    rows: DeviceRows = None

    def all_gather(self, rows: DeviceRows, widths: Sequence[int]) -> DeviceRows:
        return rows

    def send(self, rows: DeviceRows) -> None:
        self.rows = rows

    def receive(self, count: int, width: int) -> DeviceRows:
        return self.rows


class ExchangeOps(Recorder):
    def all_gather(self, x: Rows, widths: Sequence[int], collective: Collective) -> Rows:
        """Joins this rank's columns with the other ranks'. `widths` has each rank's number of them."""
        shape = x.shape._replace(width=sum(widths))
        return self._add("all_gather", shape, {"x": x}, widths=widths, collective=collective)

    def send(self, x: Rows, collective: Collective) -> Rows:
        """Sends `x` to the next pipeline stage, and returns it."""
        return self._add("send", x.shape, {"x": x}, collective=collective)

    def receive(self, width: int, collective: Collective) -> Rows:
        """The rows that the pipeline stage before has sent."""
        return self._add("receive", Shape(width), {}, width=width, collective=collective)


def is_exchange(node: Node) -> bool:
    """Whether the node moves rows between processes, which only Python can do."""
    return "collective" in node.attributes
