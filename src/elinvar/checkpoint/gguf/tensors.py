"""A GGUF file's tensors, mapped into memory."""

import math
from collections.abc import Set
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from elinvar.checkpoint import quantized
from elinvar.checkpoint.dtypes import DTYPES
from elinvar.checkpoint.gguf.header import part_names, read_header
from elinvar.checkpoint.gguf.layout import Entry
from elinvar.checkpoint.mapping import MappedFile
from elinvar.errors import SetupError


class GgufTensors:
    """The `Tensors` of a GGUF file, whole or split into parts."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._entries: dict[str, tuple[Entry, MappedFile]] = {}
        for part in map(path.with_name, part_names(path.name)):
            entries = read_header(part).tensors
            with part.open("rb") as file:
                mapped = MappedFile(file)
            self._entries |= {name: (entry, mapped) for name, entry in entries.items()}
        self.shapes = {name: tuple(entry.shape) for name, (entry, _) in self._entries.items()}
        self._read: set[MappedFile] = set()

    def tensor(self, name: str, index: int | None = None) -> NDArray[Any]:
        entry, mapped = self._entries[name]
        if entry.block_weights > 1:
            dtype = quantized.block_dtype(entry.type, entry.block_weights, entry.block_bytes)
        elif entry.type in DTYPES:
            dtype = DTYPES[entry.type]
        else:
            raise SetupError(
                f"{name} in {self.path} is {entry.type}; use a file with float or quantized weights"
            )
        shape = (*entry.shape[:-1], entry.shape[-1] // entry.block_weights)  # [..., blocks]
        self._read.add(mapped)
        return mapped.view(entry.offset, shape, dtype, index)

    def bytes_per_weight(self, kept: Set[str]) -> float:
        entries = [entry for entry, _ in self._entries.values()]
        if not entries:
            return 0
        kept = {*DTYPES, *kept}  # Other types are widened to a byte a weight.
        sizes = [entry.block_bytes / entry.block_weights if entry.type in kept else 1 for entry in entries]
        return float(np.average(sizes, weights=[math.prod(entry.shape) for entry in entries]))

    def mxfp4_weights(self) -> int:
        return sum(math.prod(entry.shape) for entry, _ in self._entries.values() if entry.type == "MXFP4")

    def release(self) -> None:
        while self._read:
            self._read.pop().release()
