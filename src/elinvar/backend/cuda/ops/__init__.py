"""The operations of backend/ops/ on a GPU. Importing a module here registers those that it has."""

import inspect
from typing import Any

from elinvar.backend.cuda.ops import (
    attention,
    encoder,
    exchanges,
    experts,
    latent,
    linear,
    norm,
    recurrent,
    rows,
)
from elinvar.backend.cuda.step import IMPLEMENTATIONS, Implementation, Step, Tensor
from elinvar.backend.graph import Node

__all__ = [
    "attention",
    "encoder",
    "exchanges",
    "experts",
    "find_implementation",
    "latent",
    "linear",
    "norm",
    "recurrent",
    "rows",
]


def find_implementation(node: Node) -> Implementation:
    """Refuses a node that uses an argument which its implementation lacks. An unused argument is None."""
    if node.op not in IMPLEMENTATIONS:
        raise ValueError(f"the CUDA back end has no operation {node.op}; use --device cpu")
    implementation = IMPLEMENTATIONS[node.op]
    known = inspect.signature(implementation).parameters
    for name, value in (*node.inputs.items(), *node.attributes.items()):
        if value is not None and name not in known:
            raise ValueError(f"the CUDA back end's {node.op} has no {name}; use --device cpu")

    def run(step: Step, **arguments: Any) -> Tensor:
        return implementation(step, **{name: value for name, value in arguments.items() if name in known})

    return run
