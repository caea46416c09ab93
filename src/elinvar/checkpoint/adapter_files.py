"""The two files that PEFT saves."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from elinvar.checkpoint.confinement import ANYWHERE, Confinement
from elinvar.checkpoint.dtypes import DTYPES
from elinvar.checkpoint.folder import (
    ADAPTER_FILE,
    ADAPTER_WEIGHTS_FILE,
    decode_object,
    decode_text,
    read_file,
)
from elinvar.checkpoint.tensors import TensorFile
from elinvar.errors import SetupError

# As it is read, as the frontend keeps it, and as a worker receives and packs it.
_COPIES_WHILE_LOADING = 4


class StoredAdapter(NamedTuple):
    origin: str
    """For messages."""
    config: Mapping[str, Any]
    tensors: Mapping[str, NDArray[Any]]


def is_adapter(path: Path) -> bool:
    """Whether a folder holds an adapter, and no model. Some trainers save the model's config with it."""
    if not os.path.exists(path / ADAPTER_FILE):
        return False
    has_weights = any(file.name != ADAPTER_WEIGHTS_FILE for file in path.glob("*.safetensors"))
    return not (has_weights and (path / "config.json").exists())


def read_adapter_config(path: Path, confinement: Confinement = ANYWHERE) -> dict[str, Any]:
    if path.suffix == ".gguf":
        raise SetupError(f"{path} is GGUF; adapters are read as PEFT saves them, from a folder")
    if not path.is_dir():
        raise SetupError(f"{path} is a file; give the folder that holds {ADAPTER_FILE}")
    file = confinement.file(path / ADAPTER_FILE)
    if (data := read_file(file)) is None:
        raise SetupError(f"{path} has no {ADAPTER_FILE}, so it is not an adapter that PEFT has saved")
    return decode_object(file, decode_text(file, data))


def read_adapter(path: Path, free_bytes: int, confinement: Confinement = ANYWHERE) -> StoredAdapter:
    """Copies it into memory, so that later changes to its files reach nothing."""
    config = read_adapter_config(path, confinement)
    weights = confinement.file(path / ADAPTER_WEIGHTS_FILE)
    if not weights.exists():
        raise SetupError(
            f"{path} has no {ADAPTER_WEIGHTS_FILE}; pickled weights (.bin) can run code and are never "
            "loaded, so save the adapter again with PEFT's save_pretrained"
        )
    file = TensorFile(weights)
    if (needed := _COPIES_WHILE_LOADING * file.size) > free_bytes:
        raise SetupError(
            f"loading {path} needs {needed / 1e9:.1f} GB of memory, and {free_bytes / 1e9:.1f} GB is free"
        )
    return StoredAdapter(str(path), config, {name: _read_tensor(file, name) for name in file.entries})


def _read_tensor(file: TensorFile, name: str) -> NDArray[Any]:
    entry = file.entries[name]
    if entry["dtype"] not in DTYPES:
        raise SetupError(f"{name[:200]!r} in {file.path} is {entry['dtype']}, not bf16, fp16 or fp32")
    data = file.read(name, lambda size: np.empty(size, np.uint8))
    return np.ndarray(entry["shape"], DTYPES[entry["dtype"]], data)
