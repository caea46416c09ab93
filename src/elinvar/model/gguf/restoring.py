"""Undoes what llama.cpp's converter does to tensors."""

from decimal import Context, Decimal
from typing import Any

import numpy as np
from numpy.typing import NDArray

from elinvar.backend.base import Floats
from elinvar.checkpoint.quantized import to_floats
from elinvar.errors import SetupError
from elinvar.model.settings import Settings


def unpermute(tensor: NDArray[Any], head_dim: int) -> NDArray[Any]:
    """Parts the two rows of a head that rotate together, which the converter puts side by side."""
    rows = np.arange(len(tensor)).reshape(-1, head_dim // 2, 2)  # [heads, pairs, 2]
    return tensor[rows.swapaxes(1, 2).ravel()]


def unpermute_qk(settings: Settings, name: str, tensor: NDArray[Any]) -> NDArray[Any]:
    """The `restore` of a family that is converted as Llama is."""
    if ".q_proj." not in name and ".k_proj." not in name:
        return tensor
    if (head_dim := settings.size("head_dim")) % 2:
        raise SetupError(f"a GGUF file's heads must have an even size, and this one's have {head_dim}")
    return unpermute(tensor, head_dim)


def less_one(tensor: NDArray[Any]) -> Floats:
    """A norm's weight, to which the converter added 1. Adding 1 again gives the file's bits."""
    return to_floats(tensor) - np.float32(1)


def log_of_negated(tensor: NDArray[Any]) -> Floats:
    """`A_log`, from `-exp(A_log)`. It is computed in decimal, since `log` differs between machines."""
    values = to_floats(tensor)
    if not (values <= 0).all():
        raise SetupError("a decay rate in the GGUF file is not negative; download it again")
    context = Context(prec=30)
    logs = [float(context.ln(Decimal(abs(value)))) for value in values.ravel().tolist()]
    return np.array(logs, np.float32).reshape(values.shape)
