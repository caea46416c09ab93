"""The KV pool. A block holds a page for each KV head of each layer."""

from typing import Any, NamedTuple

import torch

from elinvar.backend.base import BLOCK_SIZE, CacheShape
from elinvar.errors import SetupError

LARGEST_HEAD = 512


class Page(NamedTuple):
    """Keys as `[BLOCK_SIZE, key_dims]`, then values as `[BLOCK_SIZE, value_dims]`, then for int8 a float32
    scale for each key and each value. Of a latent key, only the part that is not its value counts as key."""

    key_dim: int
    value_dim: int
    key_dims: int
    value_dims: int
    """The sizes as stored: padded with zeros to powers of two, as the sizes of a tile must be."""
    bytes: int


def page_of(shape: CacheShape) -> Page:
    key_dim = shape.head_dim - shape.latent_dim
    value_dim = shape.latent_dim or shape.head_dim
    key_dims, value_dims = (max(32, 1 << (size - 1).bit_length()) for size in (key_dim, value_dim))
    items = key_dims + value_dims
    position_bytes = 2 * items if shape.dtype == "f16" else items + 8
    return Page(key_dim, value_dim, key_dims, value_dims, BLOCK_SIZE * position_bytes)


def block_bytes(shape: CacheShape) -> int:
    if shape.attention != "f32":
        raise SetupError("the CUDA back end does not have --attention int8; use --device cpu")
    page = page_of(shape)
    if shape.layers and max(page.key_dim, page.value_dim) > LARGEST_HEAD:
        raise SetupError(f"the CUDA back end has no attention heads over {LARGEST_HEAD}; use --device cpu")
    return shape.layers * shape.kv_heads * page.bytes


class Cache:
    """The pool of one cache group. `items` and `scales` are views of the same memory."""

    def __init__(self, shape: CacheShape, blocks: int, device: Any) -> None:
        self.shape = shape
        self.page = page_of(shape)
        self.memory = torch.empty((blocks, block_bytes(shape)), dtype=torch.uint8, device=device)
        flat = self.memory.flatten()
        self.items = flat.view(torch.float16 if shape.dtype == "f16" else torch.int8)
        self.scales = None if shape.dtype == "f16" else flat.view(torch.float32)
