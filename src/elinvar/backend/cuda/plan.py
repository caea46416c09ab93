"""A graph as the launches that run it."""

import inspect
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from elinvar.backend.cuda.formats import FORMATS
from elinvar.backend.cuda.ops import IMPLEMENTATIONS
from elinvar.backend.cuda.step import Step, Tensor
from elinvar.backend.graph import Graph, Node
from elinvar.backend.weights import PANEL


class _Call(NamedTuple):
    node: Node
    run: Callable[..., Tensor]
    """The node's implementation, with its attributes."""
    inputs: dict[str, Node]
    finished: list[Node]


class Plan:
    """Raises ValueError for a graph with an operation, or an argument, that the GPU lacks."""

    def __init__(self, graph: Graph) -> None:
        dtypes = _result_dtypes(graph)
        self._calls = [
            _bind(node, dtypes.get(node, torch.float32), finished) for node, finished in graph.schedule()
        ]
        self._output = graph.output

    def run(self, step: Step) -> Tensor:
        """Launches every node's kernels. The result is still on the device."""
        values: dict[Node, Tensor] = {}
        for node, run, inputs, finished in self._calls:
            values[node] = run(step, **{name: values[source] for name, source in inputs.items()})
            for source in finished:
                del values[source]
        return values[self._output]


def _bind(node: Node, result_dtype: Any, finished: list[Node]) -> _Call:
    if node.op not in IMPLEMENTATIONS:
        raise ValueError(f"the CUDA back end has no operation {node.op}; use --device cpu")
    implementation = IMPLEMENTATIONS[node.op]
    known = inspect.signature(implementation).parameters
    arguments = {**node.inputs, **node.attributes}
    for name, value in arguments.items():
        if value is not None and name not in known:
            raise ValueError(f"the CUDA back end's {node.op} has no {name}; use --device cpu")
    arguments |= {"result_shape": node.shape, "result_dtype": result_dtype}
    inputs = {name: source for name, source in node.inputs.items() if source}
    fixed = {name: value for name, value in arguments.items() if name in known and name not in inputs}
    return _Call(node, partial(implementation, **fixed), inputs, finished)


def _result_dtypes(graph: Graph) -> dict[Node, Any]:
    """The results that all of their readers would round to one type. Their own kernels do that instead,
    which saves a launch. Rows with padding are left to the reader, which also clears it."""
    wanted = defaultdict(set, {graph.output: {torch.float32}})
    for reader in graph.nodes:
        for name, source in reader.inputs.items():
            if source:
                wanted[source].add(_dtype_read(reader, name))
    return {
        node: dtypes.pop() for node, dtypes in wanted.items() if len(dtypes) == 1 and node.width % PANEL == 0
    }


def _dtype_read(reader: Node, name: str) -> Any:
    if (reader.op, name) != ("linear", "x"):
        return torch.float32
    return FORMATS[reader.attributes["matrices"][0].format].floats or torch.float32
