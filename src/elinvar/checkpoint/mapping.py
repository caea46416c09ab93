"""A file of tensors, mapped into memory."""

import mmap
from typing import IO, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

# A page fault also maps its neighbours, within a huge page at most.
_FAULT_BYTES = 2 << 20


class MappedFile:
    """Gives views, and later takes their pages back. That costs as much as the views, not as the file."""

    def __init__(self, file: IO[bytes]) -> None:
        self.memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._viewed: set[tuple[int, int]] = set()

    def view(self, offset: int, shape: tuple[int, ...], dtype: DTypeLike, index: int | None) -> NDArray[Any]:
        """A read-only tensor, or its part at `index` of the first dimension."""
        tensor: NDArray[Any] = np.ndarray(shape, dtype, self.memory, offset)
        if index is not None:
            tensor = tensor[index, ...]
            offset += index * tensor.nbytes
        self._viewed.add((offset, offset + tensor.nbytes))
        return tensor

    def release(self) -> None:
        """Takes the pages of the views since the last call out of this process's memory."""
        for start, end in self._viewed:
            first = max(0, start - start % _FAULT_BYTES - _FAULT_BYTES)
            self.memory.madvise(mmap.MADV_DONTNEED, first, end + _FAULT_BYTES - first)
        self._viewed.clear()
