"""Declares the operations that a forward pass is made of, and records a pass into a graph.

A back end implements an operation under its node's name: the CPU in csrc/ops/, and CUDA in cuda/ops/.
An attribute is an int, a bool, a float, a string, a vector of floats, a matrix or a list of matrices.
The CPU tells a float from an int, so a declaration converts its numbers.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from elinvar.backend.graph import Graph, Node, Rows, Shape
from elinvar.backend.spans import CacheShape
from elinvar.backend.weights import Floats, PackedMatrix, stored_bias

Activation: TypeAlias = Literal["none", "silu", "gelu"]
"""`gelu` is the tanh form."""
DeviceRows: TypeAlias = Any
"""Rows of float32 where the back end keeps them: a NumPy array or a tensor."""


class Attention(NamedTuple):
    """One layer's attention."""

    group: int
    """Its cache group."""
    layer: int
    """Its slot within the group's pool."""
    heads: int
    scale: float
    window: int = 0
    """The most positions that a token sees, itself included; 0 for all."""
    cap: float = 0.0
    """If not 0, scores become `cap * tanh(score / cap)`."""
    query_weight: Floats | None = None
    key_weight: Floats | None = None
    """With these, `[head_dim]`, each head is RMS-normalized before it is rotated."""
    epsilon: float = 0.0


class Collective(Protocol):
    """One rank's link to the others of its model. Values only travel: no sum crosses a rank."""

    def all_gather(self, rows: DeviceRows, widths: Sequence[int]) -> DeviceRows:
        """Joins the columns of the stage's ranks, in their order."""

    def send(self, rows: DeviceRows) -> None:
        """Sends to the next stage. It may return before the rows have arrived."""

    def receive(self, count: int, width: int) -> DeviceRows:
        """Receives from the stage before."""


class Ops:
    """The operations. Each call adds a node to the graph, and none changes its arguments."""

    def __init__(self, caches: Sequence[CacheShape]) -> None:
        self.nodes: list[Node] = []
        self._caches = caches

    def embed(self, table: PackedMatrix, scale: float = 1.0, positions: PackedMatrix | None = None) -> Rows:
        """Each token's row of the table, times `scale`, plus its position's row."""
        return self._add(
            "embed", Shape(table.inputs), {}, table=table, scale=float(scale), positions=positions
        )

    def norm(
        self,
        x: Rows,
        weight: Floats,
        epsilon: float,
        bias: Floats | None = None,
        residual: Rows | None = None,
    ) -> Rows:
        """An RMS norm, or with a bias a layer norm; then `+ residual`."""
        inputs = {"x": x, "residual": residual}
        return self._add("norm", x.shape, inputs, weight=weight, bias=bias, epsilon=float(epsilon))

    def linear(
        self,
        x: Rows,
        matrix: PackedMatrix,
        bias: Floats | None = None,
        residual: Rows | None = None,
        activation: Activation = "none",
    ) -> Rows:
        """`x @ matrix.T + bias`, activated (if gated: the gates, times the values), `+ residual`."""
        shape = x.shape._replace(width=matrix.outputs)
        inputs = {"x": x, "routes": None, "residual": residual}
        if bias is not None:
            bias = stored_bias(bias, matrix)
        return self._add(
            "linear", shape, inputs, matrices=[matrix], gated=matrix.gated, bias=bias, activation=activation
        )

    def soft_cap(self, x: Rows, cap: float) -> Rows:
        """`cap * tanh(x / cap)`"""
        return self._add("soft_cap", x.shape, {"x": x}, cap=float(cap))

    def route(self, logits: Rows, top_k: int, normalized: bool) -> Rows:
        """Each token's `top_k` best experts, ties going to the lower index, and then their weights: the
        softmax over all experts, or if `normalized` over those."""
        shape = logits.shape._replace(width=2 * top_k)
        return self._add("route", shape, {"logits": logits}, top_k=int(top_k), normalized=bool(normalized))

    def expert_linear(
        self, x: Rows, routes: Rows, matrices: Sequence[PackedMatrix], activation: Activation = "none"
    ) -> Rows:
        """A row for each of a token's experts. `x` has those rows already, or one for each token."""
        first = matrices[0]
        shape = x.shape._replace(width=first.outputs, fanout=routes.width // 2)
        inputs = {"x": x, "routes": routes, "residual": None}
        return self._add(
            "linear",
            shape,
            inputs,
            matrices=list(matrices),
            gated=first.gated,
            bias=None,
            activation=activation,
        )

    def mix_experts(self, results: Rows, routes: Rows, residual: Rows | None = None) -> Rows:
        """`residual`, plus each expert's weighted row in the order of their indices."""
        inputs = {"results": results, "routes": routes, "residual": residual}
        return self._add("mix_experts", routes.shape._replace(width=results.width), inputs)

    def rotary_angles(self, frequencies: Floats, scale: float) -> Rows:
        """Each position's cosines, then its sines, times `scale`."""
        shape = Shape(2 * len(frequencies))
        return self._add("rotary_angles", shape, {}, frequencies=frequencies, scale=float(scale))

    def attention(self, qkv: Rows, angles: Rows | None, layer: Attention) -> Rows:
        """Rotates the first `angles.width` dimensions of queries and keys, stores keys and values, and
        attends to what is stored. `qkv` is `[tokens, (heads + 2 * kv_heads) * head_dim]`."""
        if not 0 <= layer.group < len(self._caches):
            raise ValueError(f"there is no cache group {layer.group}")
        shape = Shape(layer.heads * self._caches[layer.group].head_dim)
        layer = layer._replace(scale=float(layer.scale), cap=float(layer.cap), epsilon=float(layer.epsilon))
        return self._add("attention", shape, {"qkv": qkv, "angles": angles}, **layer._asdict())

    def output_rows(self, x: Rows) -> Rows:
        """The rows of the tokens that get logits."""
        return self._add("output_rows", Shape(x.width, outputs_only=True), {"x": x})

    def columns(self, x: Rows, start: int, stop: int) -> Rows:
        """`x[:, start:stop]`"""
        return self._add(
            "columns", x.shape._replace(width=stop - start), {"x": x}, start=int(start), stop=int(stop)
        )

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

    def _add(self, op: str, shape: Shape, inputs: Mapping[str, Rows | None], /, **attributes: Any) -> Rows:
        node = Node(op, shape, inputs, attributes)
        self.nodes.append(node)
        return node


def record(forward: Callable[[Ops], Rows], caches: Sequence[CacheShape]) -> Graph:
    ops = Ops(caches)
    output = forward(ops)
    return Graph(ops.nodes, output)


def is_exchange(node: Node) -> bool:
    """Whether the node moves rows between processes, which only Python can do."""
    return "collective" in node.attributes
