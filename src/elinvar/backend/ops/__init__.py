"""Declares the operations that a forward pass is made of, and records a pass into a graph.

A back end implements an operation under its node's name: the CPU in csrc/ops/, and CUDA in cuda/ops/.
An attribute is an int, a bool, a float, a string, a vector of floats, a matrix or a list of matrices.
The CPU tells a float from an int, so a declaration converts its numbers.
"""

from collections.abc import Callable, Sequence

from elinvar.backend.graph import Graph, Rows
from elinvar.backend.ops.attention import AttentionOps
from elinvar.backend.ops.encoder import EncoderOps
from elinvar.backend.ops.exchanges import ExchangeOps
from elinvar.backend.ops.linear import LinearOps
from elinvar.backend.ops.recurrent import RecurrentOps
from elinvar.backend.ops.rows import RowOps
from elinvar.backend.spans import GroupShape


class Ops(EncoderOps, LinearOps, RowOps, AttentionOps, RecurrentOps, ExchangeOps):
    """The operations. Each call adds a node to the graph, and none changes its arguments."""


def record(forward: Callable[[Ops], Rows], caches: Sequence[GroupShape]) -> Graph:
    ops = Ops(caches)
    output = forward(ops)
    return Graph(ops.nodes, output)
