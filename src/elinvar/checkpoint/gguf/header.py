"""Reads a GGUF file's header. Its tokenizer takes seconds to build, so the result is cached."""

import json
import re
from functools import lru_cache
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from elinvar.checkpoint.disk_cache import cached_on_disk
from elinvar.checkpoint.dtypes import DTYPES
from elinvar.checkpoint.gguf.layout import Entry, LayoutReader, damaged
from elinvar.errors import SetupError

_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
_ROPE_FACTORS = "rope_freqs.weight"
_MAX_ROPE_FACTORS = 1 << 12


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
        return _read_once(path, status.st_size, status.st_ctime_ns)
    except OSError as error:
        raise SetupError(f"{path} cannot be read ({error.strerror}); download it again") from error


@lru_cache(maxsize=16)
def _read_once(path: Path, *version: int) -> Header:
    """Reads a header once in this process, and again if the file's `version` changes."""
    files, problem, tensors = cached_on_disk(path, "gguf", lambda: _parse(path))
    return Header(files, problem, {name: Entry(*entry) for name, entry in tensors.items()})


def _parse(path: Path) -> Header:
    from elinvar.checkpoint.gguf import metadata, vocabulary

    with path.open("rb") as file:
        values, tensors = LayoutReader(path, file).read()
        rope_factors = _rope_factors(path, file, tensors.get(_ROPE_FACTORS))
    first, *others = part_names(path.name)
    if path.name != first:
        return Header({}, None, tensors)
    if values.get("split.no"):
        raise SetupError(f"{path} is a later part of a split file; give all parts their original names")
    names = {*tensors}.union(*(read_header(path.with_name(name)).tensors for name in others))
    files = {"config.json": json.dumps(metadata.model_config(path, values, names, rope_factors))}
    try:
        return Header(files | vocabulary.tokenizer_files(values), None, tensors)
    except Exception as error:  # The tokenizers library raises nothing more specific.
        cause = " ".join(str(error)[:200].split())
        cure = "name the original model with --tokenizer"
        return Header(files, f"the tokenizer in {path} cannot be used ({cause}); {cure}", tensors)


def _rope_factors(path: Path, file: IO[bytes], entry: Entry | None) -> list[float] | None:
    if entry is None:
        return None
    if entry.type not in DTYPES or len(entry.shape) > 1 or entry.shape[0] > _MAX_ROPE_FACTORS:
        raise damaged(path, f"{_ROPE_FACTORS} is not a short vector of floats")
    file.seek(entry.offset)
    factors: list[float] = np.frombuffer(file.read(entry.size), DTYPES[entry.type]).astype(float).tolist()
    return factors
