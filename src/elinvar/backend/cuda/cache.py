"""The KV pool, in the pages that kernels/attention.py describes."""

from typing import Any

import torch

from elinvar.backend.base import BLOCK_SIZE, CacheShape
from elinvar.errors import SetupError


def padded_head(shape: CacheShape) -> int:
    """The head size as stored: a power of two, as the size of a tile must be."""
    return max(32, 1 << (shape.head_dim - 1).bit_length())


def page_bytes(shape: CacheShape) -> int:
    head_bytes = 2 * padded_head(shape) if shape.dtype == "f16" else padded_head(shape) + 4
    return 2 * BLOCK_SIZE * head_bytes


def block_bytes(shape: CacheShape) -> int:
    if shape.latent_dim:
        raise SetupError("the CUDA back end does not run latent attention; use --device cpu")
    if shape.attention != "f32":
        raise SetupError("the CUDA back end does not have --attention int8; use --device cpu")
    return shape.layers * shape.kv_heads * page_bytes(shape)


class Cache:
    """The pool of one cache group. `items` and `scales` are views of the same memory."""

    def __init__(self, shape: CacheShape, blocks: int, device: Any) -> None:
        self.shape = shape
        self.memory = torch.empty((blocks, block_bytes(shape)), dtype=torch.uint8, device=device)
        flat = self.memory.flatten()
        self.items = flat.view(torch.float16 if shape.dtype == "f16" else torch.int8)
        self.scales = None if shape.dtype == "f16" else flat.view(torch.float32)
