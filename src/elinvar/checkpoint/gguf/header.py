"""Reads a GGUF file's header. Its tokenizer takes seconds to build, so the result is cached."""

import json
import re
from functools import lru_cache
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from elinvar.checkpoint.disk_cache import cached_on_disk
from elinvar.checkpoint.dtypes import DTYPES
from elinvar.checkpoint.gguf.layout import Entry, LayoutReader, damaged
from elinvar.errors import SetupError

_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
_ROPE_FACTORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
_MAX_ROPE_FACTORS = 1 << 12
_CACHE_VERSION = 2
"""Raise it when the same file gives another `Header`."""


class Contents(NamedTuple):
    """What a file says of its model. A family makes a config.json of it."""

    values: dict[str, Any]
    """The metadata, without the tokenizer's."""
    vocab_size: int
    shapes: dict[str, list[int]]
    """Of the tensors of all parts."""
    vectors: dict[str, list[float]]
    """The tensors that hold settings: the factors of the rotary frequencies."""


class Header(NamedTuple):
    """A GGUF file's metadata and its table of tensors."""

    files: dict[str, str]
    """The texts of the tokenizer's files, and of a config.json that has only the end tokens."""
    tokenizer_problem: str | None
    """Why the file's tokenizer cannot be used. It matters only if no other is given."""
    tensors: dict[str, Entry]
    contents: Contents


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
    files, problem, tensors, contents = cached_on_disk(path, _CACHE_VERSION, lambda: _parse(path))
    entries = {name: Entry(*entry) for name, entry in tensors.items()}
    return Header(files, problem, entries, Contents(*contents))


def _parse(path: Path) -> Header:
    from elinvar.checkpoint.gguf import metadata, vocabulary

    with path.open("rb") as file:
        values, tensors = LayoutReader(path, file).read()
        vectors = {
            name: _vector(path, file, name, tensors[name]) for name in _ROPE_FACTORS if name in tensors
        }
    shapes = {name: entry.shape for name, entry in tensors.items()}
    first, *others = part_names(path.name)
    if path.name != first:
        return Header({}, None, tensors, Contents({}, 0, shapes, vectors))
    if values.get("split.no"):
        raise SetupError(f"{path} is a later part of a split file; give all parts their original names")
    for name in others:
        other = read_header(path.with_name(name)).contents
        shapes |= other.shapes
        vectors |= other.vectors
    metadata.check_arrays(path, values)
    settings = {key: value for key, value in values.items() if not key.startswith("tokenizer.")}
    contents = Contents(settings, len(values.get("tokenizer.ggml.tokens", ())), shapes, vectors)
    files = {"config.json": json.dumps({"eos_token_id": metadata.end_ids(values)})}
    try:
        return Header(files | vocabulary.tokenizer_files(values), None, tensors, contents)
    except Exception as error:  # The tokenizers library raises nothing more specific.
        cause = " ".join(str(error)[:200].split())
        cure = "name the original model with --tokenizer"
        return Header(files, f"the tokenizer in {path} cannot be used ({cause}); {cure}", tensors, contents)


def _vector(path: Path, file: IO[bytes], name: str, entry: Entry) -> list[float]:
    if entry.type not in DTYPES or len(entry.shape) > 1 or entry.shape[0] > _MAX_ROPE_FACTORS:
        raise damaged(path, f"{name} is not a short vector of floats")
    file.seek(entry.offset)
    factors: list[float] = np.frombuffer(file.read(entry.size), DTYPES[entry.type]).astype(float).tolist()
    return factors
