"""Everything that a step tells the device, in one copy."""

from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

# Triton compiles again for a pointer that is not aligned to 16 bytes.
_ALIGNMENT = 4


class Staging:
    """Lists of 32-bit words, end to end. Lists of the same sizes lie at the same addresses each time,
    which is what a CUDA graph needs."""

    def __init__(self, device: Any) -> None:
        self.words = torch.empty(0, dtype=torch.int32, device=device)
        self._host = self.words.cpu()

    def send(self, *lists: ArrayLike) -> list[Any]:
        """Copies the lists, and returns each one's view on the device. The last copy must have arrived."""
        arrays = [np.asarray(words, np.int32) for words in lists]
        sizes = [len(array) + _ALIGNMENT - len(array) % _ALIGNMENT for array in arrays]
        starts = np.cumsum([0, *sizes]).tolist()
        if starts[-1] > len(self.words):
            self.words = self.words.new_empty(max(2 * starts[-1], 1 << 16))
            self._host = torch.empty(len(self.words), dtype=torch.int32, pin_memory=self.words.is_cuda)
        host = self._host.numpy()
        for start, array in zip(starts, arrays, strict=False):
            host[start : start + len(array)] = array
        self.words[: starts[-1]].copy_(self._host[: starts[-1]], non_blocking=True)
        return [
            self.words[start : start + max(1, len(array))]
            for start, array in zip(starts, arrays, strict=False)
        ]
