"""Reads a GGUF file's header. That takes seconds for a large vocabulary, so the result is cached."""

import json
import re
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from elinvar.checkpoint.disk_cache import cached_on_disk
from elinvar.errors import SetupError

_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")


class Entry(NamedTuple):
    """Where a tensor lies in its file, and how it is stored."""

    type: str
    block_weights: int
    block_bytes: int
    shape: list[int]
    offset: int


class Header(NamedTuple):
    """A GGUF file's metadata and its table of tensors."""

    files: dict[str, str]
    """The texts of config.json and of the tokenizer's files."""
    tokenizer_problem: str | None
    """Why the file's tokenizer cannot be used. It matters only if no other is given."""
    tensors: dict[str, Entry]


def part_names(name: str) -> list[str]:
    """The names of all parts of a split file, given any one. The first part has the metadata."""
    if not (found := _PART.fullmatch(name)):
        return [name]
    return [f"{found[1]}-{part:05}-of-{found[2]}.gguf" for part in range(1, int(found[2]) + 1)] or [name]


def read_header(path: Path) -> Header:
    try:
        status = path.stat()
    except OSError as error:
        raise SetupError(f"{path} cannot be read ({error.strerror}); download it again") from error
    return _read_once(path, status.st_size, status.st_ctime_ns)


@lru_cache(maxsize=16)
def _read_once(path: Path, *version: int) -> Header:
    """Reads a header once in this process, and again if the file's `version` changes."""
    files, problem, tensors = cached_on_disk(path, "gguf", lambda: _parse(path))
    return Header(files, problem, {name: Entry(*entry) for name, entry in tensors.items()})


def _parse(path: Path) -> Header:
    import gguf

    from elinvar.checkpoint.gguf import metadata

    try:
        reader = gguf.GGUFReader(path)
        if reader.byte_order != "I":
            raise SetupError(f"{path} is big-endian; use the little-endian file")
        tensors = {
            tensor.name: Entry(
                tensor.tensor_type.name,
                *gguf.GGML_QUANT_SIZES[tensor.tensor_type],
                tensor.shape.tolist()[::-1],
                int(tensor.data_offset),
            )
            for tensor in reader.tensors
        }
        values: dict[str, Any] = {name: field.contents() for name, field in reader.fields.items()}
        if values.get("split.no"):
            return Header({}, None, tensors)
        others = [
            read_header(path.with_name(name)).tensors for name in part_names(path.name) if name != path.name
        ]
        rope_factors = next(
            (tensor.data.tolist() for tensor in reader.tensors if tensor.name == "rope_freqs.weight"), None
        )
        config = metadata.model_config(path, values, {*tensors}.union(*others), rope_factors)
        files = {"config.json": json.dumps(config)}
    except SetupError:
        raise
    except Exception as error:  # The library raises whatever NumPy does.
        raise SetupError(f"{path} is cut off or damaged ({error!r}); download it again") from error
    try:
        return Header(files | metadata.tokenizer_files(values), None, tensors)
    except Exception as error:
        return Header(
            files,
            f"the tokenizer in {path} cannot be used ({error}); name the original model with --tokenizer",
            tensors,
        )
