"""Groups independent linear layers, so that a small one, such as a router, does not leave threads idle."""

from typing import TypeAlias

from elinvar.backend.cpu._kernels import MOST_JOINED
from elinvar.backend.graph import Graph, Node
from elinvar.backend.ops.exchanges import is_exchange

# How far a layer may move forward. Its result then lives longer, which costs memory.
_REACH = 6

Stage: TypeAlias = list[Node]
"""Nodes that run in the same loops of the thread pool."""


def plan_stages(graph: Graph) -> list[Stage]:
    """Only linear layers move, since they touch no cache."""
    stages: list[Stage] = []
    done: set[Node | None] = {None}
    for index, node in enumerate(graph.nodes):
        if node in done:
            continue
        stage = [node]
        for later in graph.nodes[index + 1 : index + 1 + _REACH] if node.op == "linear" else ():
            if is_exchange(later) or len(stage) == MOST_JOINED:
                break
            if later.op == "linear" and later not in done and done.issuperset(later.inputs.values()):
                stage.append(later)
        stages.append(stage)
        done.update(stage)
    return stages
