"""A graph as the launches that run it."""

from elinvar.backend.cuda.ops import find_implementation
from elinvar.backend.cuda.step import Step, Tensor
from elinvar.backend.graph import Graph, Node


class Plan:
    """Raises ValueError for a graph with an operation that the GPU lacks."""

    def __init__(self, graph: Graph) -> None:
        self._nodes = [(node, find_implementation(node), finished) for node, finished in graph.schedule()]
        self._output = graph.output

    def run(self, step: Step) -> Tensor:
        """Launches every node's kernels. The result is still on the device."""
        values: dict[Node, Tensor] = {}
        for node, implementation, finished in self._nodes:
            inputs = {name: values[source] if source else None for name, source in node.inputs.items()}
            values[node] = implementation(step, **inputs, **node.attributes)
            for source in finished:
                del values[source]
        return values[self._output]
