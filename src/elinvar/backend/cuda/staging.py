"""Copies between the host and the device, for which the host does not wait.

They go through pinned memory from PyTorch's allocator, which hands a buffer out again only after the
copies that use it have run.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from elinvar.backend.base import Ids

# Triton compiles again for a pointer that is not aligned to 16 bytes.
_ALIGNMENT = 4


def aligned(words: int) -> int:
    """The room that a list takes. It is never 0, so that every list has an address."""
    return words + _ALIGNMENT - words % _ALIGNMENT


def send_to(target: Any, words: Ids) -> None:
    """Overwrites the start of a tensor, after all that has been launched so far."""
    host = torch.empty(len(words), dtype=torch.int32, pin_memory=target.is_cuda)
    host.numpy()[:] = words
    target[: len(words)].copy_(host, non_blocking=True)


def send(lists: Sequence[Ids], device: Any) -> list[Any]:
    """Makes one copy, and returns each list's view on the device."""
    *starts, size = itertools.accumulate((aligned(len(words)) for words in lists), initial=0)
    host = torch.empty(size, dtype=torch.int32, pin_memory=device.type == "cuda")
    view = host.numpy()
    for start, words in zip(starts, lists, strict=True):
        view[start : start + len(words)] = words
    placed = host.to(device, non_blocking=True)
    return [placed[start : start + max(1, len(words))] for start, words in zip(starts, lists, strict=True)]


class Download:
    """Words on their way to the host. Waiting for them does not wait for what is launched later."""

    def __init__(self, words: Any) -> None:
        self._host = torch.empty(len(words), dtype=torch.int32, pin_memory=words.is_cuda)
        self._host.copy_(words, non_blocking=True)
        self._arrived = torch.cuda.current_stream().record_event() if words.is_cuda else None

    def wait(self) -> Ids:
        if self._arrived:
            self._arrived.synchronize()
        words: Ids = self._host.numpy()
        return words
