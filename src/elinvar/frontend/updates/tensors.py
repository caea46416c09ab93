"""Tensors that a caller has in memory, from NumPy or PyTorch, as arrays."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from elinvar.errors import SetupError

NamedTensors: TypeAlias = Mapping[str, Any] | Iterable[tuple[str, Any]]
Source: TypeAlias = str | os.PathLike[str] | NamedTensors


def as_arrays(tensors: NamedTensors) -> dict[str, NDArray[Any]]:
    """They may share the caller's memory."""
    try:
        named = dict(tensors)
    except (TypeError, ValueError):
        kind = type(tensors).__name__
        raise SetupError(f"give a path, or tensors by their names as in a state_dict, not a {kind}") from None
    return {str(name): _as_array(str(name), tensor) for name, tensor in named.items()}


def _as_array(name: str, tensor: Any) -> NDArray[Any]:
    if type(tensor).__module__.startswith("torch"):
        import torch

        tensor = tensor.detach().cpu()
        is_bf16 = tensor.dtype == torch.bfloat16
        tensor = tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16) if is_bf16 else tensor.numpy()
    if not isinstance(tensor, np.ndarray):
        raise SetupError(f"{name[:200]!r} is a {type(tensor).__name__}, not a tensor of NumPy or PyTorch")
    return np.require(tensor, requirements="C")
