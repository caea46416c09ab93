"""What an operation on the GPU works with: tensors, the batch, and the table of implementations."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from elinvar.backend.cuda.batch import BatchLists, BatchShape
from elinvar.backend.weights import whole_panels

_T = TypeVar("_T")


@dataclass(frozen=True)
class Tensor:
    """Activations on the device."""

    data: Any
    """`[count, stride]`. Nothing reads the columns from `width` on. It is float32, unless the plan has
    asked an operation for the `result_dtype` to which its readers would round it."""
    width: int

    @property
    def count(self) -> int:
        return len(self.data)

    @property
    def stride(self) -> int:
        return whole_panels(self.width)


def as_tensor(values: Any, device: Any) -> Tensor:
    """Copies an array or a tensor of `[count, width]`."""
    count, width = values.shape
    data = torch.zeros((count, whole_panels(width)), dtype=torch.float32, device=device)
    data[:, :width] = torch.as_tensor(values)
    return Tensor(data, width)


def data_of(tensor: Tensor | None) -> Any:
    return tensor.data if tensor else None


class Constants:
    """Small arrays, each copied to the device once, and so not while a CUDA graph is captured.

    They are known by their identity, so they must be a node's attributes, and not made anew in each step.
    """

    def __init__(self, device: Any) -> None:
        self._device = device
        # With its source, whose id could otherwise pass to another object.
        self._known: dict[int, tuple[object, Any]] = {}

    def __call__(self, array: NDArray[Any] | None) -> Any:
        return None if array is None else self.derive(array, np.asarray)

    def derive(self, source: _T, make: Callable[[_T], NDArray[Any]]) -> Any:
        """The one array that is made from an attribute."""
        if id(source) not in self._known:
            array = make(source)
            padded = np.pad(array, (0, whole_panels(len(array)) - len(array)))
            self._known[id(source)] = source, torch.from_numpy(padded).to(self._device)
        return self._known[id(source)][1]


@dataclass(frozen=True)
class Step:
    """One run of the graph."""

    device: Any
    shape: BatchShape
    lists: BatchLists
    caches: Sequence[Any]
    """Each group's `Cache` or `StatePool`."""
    constants: Constants
    faults: Any
    """int32, `[rows]`: set where a key or a value could not be stored."""

    shared: dict[Hashable, Any] = field(default_factory=dict)
    """What one operation has worked out for the later ones of this step."""

    def empty(self, count: int, width: int, dtype: Any = torch.float32) -> Tensor:
        data = torch.empty((count, whole_panels(width)), dtype=dtype, device=self.device)
        return Tensor(data, width)


Implementation: TypeAlias = Callable[..., Tensor]
"""Takes the step, then a node's inputs and attributes by name, and if it wants them `result_shape` and
`result_dtype`. It launches its kernels at once and never waits for them, so that a CUDA graph can capture it.
"""

IMPLEMENTATIONS: dict[str, Implementation] = {}


def operation(implementation: Implementation) -> Implementation:
    """Registers a function as the operation of its name."""
    IMPLEMENTATIONS[implementation.__name__] = implementation
    return implementation
