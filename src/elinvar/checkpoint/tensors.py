"""Safetensors files, mapped into memory.

The safetensors library validates a file. Its arrays are copies, and keep the file resident too,
so tensors are mapped here, and their pages are given back once they have been packed.
"""

import json
import math
import os
import struct
import weakref
from collections.abc import Callable, Mapping, Set
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from elinvar.checkpoint.dtypes import DTYPES, QUANTIZED_DTYPES
from elinvar.checkpoint.folder import INDEX_FILE, SHARD_FILES, SINGLE_FILE, ModelFolder, refuse_lfs_pointer
from elinvar.checkpoint.mapping import MappedFile
from elinvar.errors import SetupError

_LENGTH = struct.Struct("<Q")
_ALIGNMENT = 64
# A large tensor is read in pieces by several threads, since one cannot fill memory's bandwidth.
_PIECE_BYTES = 2 << 20
_READERS = 4


Shapes: TypeAlias = Mapping[str, tuple[int, ...]]
"""By a tensor's stored name. They count weights, not quantized blocks."""


class Tensors(Protocol):
    """A model's weights, under the names that its files give them."""

    path: Path

    @property
    def shapes(self) -> Shapes: ...

    def tensor(self, name: str, index: int | None = None) -> NDArray[Any]:
        """A view of a tensor, or of its part at `index` of the first dimension."""

    def bytes_per_weight(self, kept: Set[str]) -> float:
        """The mean size of a weight, once the quantized types that are not `kept` have been widened."""

    def mxfp4_weights(self) -> int:
        """How many weights are in MXFP4, which they stay in under every recipe."""

    def release(self) -> None:
        """Takes the pages read since the last call out of this process's memory. Views stay valid."""


class TensorFile:
    """One safetensors file, validated and mapped."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with path.open("rb") as file:
                refuse_lfs_pointer(path, file.read(64))
                with safe_open(path, "numpy"):
                    self._mapped = MappedFile(file)
                self._descriptor = os.dup(file.fileno())
        except FileNotFoundError as error:
            raise SetupError(f"{path} is missing; download the model again") from error
        except OSError as error:
            raise SetupError(f"{path} cannot be read: {error}") from error
        except SafetensorError as error:
            raise SetupError(
                f"{path} is cut off or damaged ({error}); download or convert it again"
            ) from error
        weakref.finalize(self, os.close, self._descriptor)
        self._version = self._version_on_disk()
        self.size = len(self._mapped.memory)
        (header_bytes,) = _LENGTH.unpack_from(self._mapped.memory)
        self._start = _LENGTH.size + header_bytes
        self.entries: dict[str, Any] = json.loads(self._mapped.memory[_LENGTH.size : self._start])
        self.metadata: dict[str, str] = self.entries.pop("__metadata__", None) or {}

    def tensor(self, name: str, index: int | None = None, dtypes: Mapping[str, Any] = DTYPES) -> NDArray[Any]:
        """A read-only view of the file."""
        entry = self._entry(name)
        if entry["dtype"] not in dtypes:
            raise SetupError(f"{name} in {self.path} is {entry['dtype']}; use the bf16, fp16 or fp32 model")
        offset = self._start + entry["data_offsets"][0]
        return self._mapped.view(offset, entry["shape"], dtypes[entry["dtype"]], index)

    def read(self, name: str, allocate: Callable[[int], NDArray[np.uint8]]) -> NDArray[np.uint8]:
        """A copy of a tensor's bytes, in memory from `allocate`."""
        begin, end = self._entry(name)["data_offsets"]
        data = allocate(end - begin)

        def read_piece(start: int) -> int:
            piece = data[start : start + _PIECE_BYTES]
            return os.preadv(self._descriptor, [piece.data], self._start + begin + start)

        starts = range(0, len(data), _PIECE_BYTES)
        try:
            with ThreadPoolExecutor(_READERS) as pool:
                count = sum(pool.map(read_piece, starts) if len(starts) > 1 else map(read_piece, starts))
        except OSError as error:
            raise SetupError(f"{self.path} cannot be read: {error}") from error
        self._check_unchanged()
        if count != len(data):
            raise SetupError(f"{self.path} is cut off; download or convert it again")
        return data

    def release(self) -> None:
        self._check_unchanged()
        self._mapped.release()

    def _entry(self, name: str) -> Any:
        if name not in self.entries:
            raise SetupError(f"{self.path} lacks the tensor {name}; download or convert it again")
        return self.entries[name]

    def _check_unchanged(self) -> None:
        """Half of one model and half of another would load, and answer nonsense."""
        if self._version_on_disk() != self._version:
            raise SetupError(f"{self.path} changed while it was being loaded; start again")

    def _version_on_disk(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns


def read_index(folder: ModelFolder) -> dict[str, str]:
    """The weight map of a sharded checkpoint: the name of each tensor's file."""
    weight_map = folder.read_json(INDEX_FILE).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
        raise SetupError(f"{folder.path / INDEX_FILE} has no weight_map; download it again")
    if outside := [
        name for name in weight_map.values() if Path(name).is_absolute() or ".." in Path(name).parts
    ]:
        raise SetupError(f"{folder.path / INDEX_FILE} names {outside[0]!r}, which is outside the folder")
    return weight_map


class Checkpoint:
    """The tensors of one file or of several shards. Where there is an index, it decides."""

    def __init__(self, folder: ModelFolder) -> None:
        self.path = folder.path
        if folder.has(INDEX_FILE):
            weight_map = read_index(folder)
            shards = {name: TensorFile(folder.path / name) for name in set(weight_map.values())}
            self._files = {tensor: shards[name] for tensor, name in weight_map.items()}
        elif (folder.path / SINGLE_FILE).exists():
            single = TensorFile(folder.path / SINGLE_FILE)
            self._files = dict.fromkeys(single.entries, single)
        elif shards_alone := sorted(folder.path.glob(SHARD_FILES)):
            raise SetupError(f"{shards_alone[0]} is a shard, and {INDEX_FILE} is missing; download it too")
        else:
            raise SetupError(
                f"{folder.path} has neither {SINGLE_FILE} nor {INDEX_FILE}; pickled weights (.bin, .pth) can "
                "run code and are never loaded, so save the model with Transformers' save_pretrained"
            )
        self.entries = {
            name: file.entries[name] for name, file in self._files.items() if name in file.entries
        }
        self.shapes = {name: tuple(entry["shape"]) for name, entry in self.entries.items()}
        self._read: set[TensorFile] = set()

    def tensor(self, name: str, index: int | None = None) -> NDArray[Any]:
        self._read.add(self._files[name])
        return self._files[name].tensor(name, index)

    def raw(self, name: str, index: int | None = None) -> NDArray[Any]:
        """As `tensor`, for the parts of quantized weights too. FP8 comes as bytes."""
        self._read.add(self._files[name])
        return self._files[name].tensor(name, index, DTYPES | QUANTIZED_DTYPES)

    def bytes_per_weight(self, kept: Set[str]) -> float:
        offsets = [entry["data_offsets"] for entry in self.entries.values()]
        size: int = sum(end - begin for begin, end in offsets)
        floats = [name for name, entry in self.entries.items() if entry["dtype"] != "U8"]
        count = sum(math.prod(self.shapes[name]) for name in floats) + self.mxfp4_weights()
        return size / max(1, count)

    def mxfp4_weights(self) -> int:
        return sum(2 * math.prod(shape) for name, shape in self.shapes.items() if name.endswith("_blocks"))

    def release(self) -> None:
        while self._read:
            self._read.pop().release()


class JoinedTensors:
    """A model's tensors, and those of further files, each under a prefix."""

    def __init__(self, model: Tensors, files: Mapping[str, Path]) -> None:
        self.path = model.path
        self.shapes = dict(model.shapes)
        self._model = model
        self._further: dict[str, tuple[TensorFile, str]] = {}
        for prefix, path in files.items():
            if not path.exists():
                raise SetupError(
                    f"{path} is missing; pickled weights (.bin) can run code and are never loaded, so if it "
                    "has only those, save the model again with sentence-transformers"
                )
            file = TensorFile(path)
            for name, entry in file.entries.items():
                self._further[prefix + name] = file, name
                self.shapes[prefix + name] = tuple(entry["shape"])

    def tensor(self, name: str, index: int | None = None) -> NDArray[Any]:
        if name not in self._further:
            return self._model.tensor(name, index)
        file, stored_name = self._further[name]
        return file.tensor(stored_name, index)

    def bytes_per_weight(self, kept: Set[str]) -> float:
        return self._model.bytes_per_weight(kept)

    def mxfp4_weights(self) -> int:
        return self._model.mxfp4_weights()

    def release(self) -> None:
        self._model.release()
        for file, _ in self._further.values():
            file.release()


def write_aligned(path: Path, tensors: Mapping[str, NDArray[np.uint8]], metadata: Mapping[str, str]) -> None:
    """Writes byte tensors in the given order, starting on a cache line.

    The library's writer would sort them and align them to 8 bytes, and every vector load from a
    mapping of the file would then straddle two lines.
    """
    header: dict[str, object] = {"__metadata__": dict(metadata)}
    end = 0
    for name, data in tensors.items():
        header[name] = {"dtype": "U8", "shape": [data.size], "data_offsets": [end, end + data.size]}
        end += data.size
    encoded = json.dumps(header).encode()
    encoded += b" " * (-(_LENGTH.size + len(encoded)) % _ALIGNMENT)
    with path.open("wb") as file:
        file.write(_LENGTH.pack(len(encoded)) + encoded)
        for data in tensors.values():
            file.write(data.data)
