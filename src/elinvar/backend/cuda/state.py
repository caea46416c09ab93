"""The pool of a group of recurrent layers."""

from typing import Any

import torch

from elinvar.backend.base import StateShape
from elinvar.errors import SetupError


def block_bytes(shape: StateShape) -> int:
    raise SetupError("the CUDA back end does not run recurrent layers; use --device cpu")


class StatePool:
    def __init__(self, shape: StateShape, blocks: int, device: Any) -> None:
        self.shape = shape
        self.memory = torch.empty((blocks, block_bytes(shape)), dtype=torch.uint8, device=device)
