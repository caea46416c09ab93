"""Turns a hub id or a path into a folder, or a GGUF file, on this machine."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from elinvar.checkpoint import hub
from elinvar.checkpoint.folder import ModelFolder, refuse_lfs_pointer
from elinvar.checkpoint.gguf.header import part_names, read_header
from elinvar.errors import SetupError

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_HUB_FILE = re.compile(r"(\w[\w.-]*/\w[\w.-]*)/(\w.*\.gguf)")
# What is published beside a model's GGUF file: its vision tower, its draft head, its calibration.
_COMPANION = re.compile(r"mmproj|^mtp-|^imatrix|\.imatrix\.")


def _any_architecture(file: str, architecture: str) -> None:
    pass


def locate(
    model: str,
    revision: str | None = None,
    tokenizer: str | None = None,
    check: Callable[[ModelFolder], object] = lambda folder: None,
    check_architecture: hub.CheckArchitecture = _any_architecture,
) -> ModelFolder:
    """Finds a model's files, downloading them if need be. `tokenizer` names a replacement for its own.

    `check` is given the small files before any weights are downloaded, and may raise.
    """
    tokenizer_path = _find_tokenizer(tokenizer) if tokenizer else None
    path = _find(
        model,
        revision,
        lambda small_files: check(ModelFolder(small_files, tokenizer_path)),
        check_architecture,
    )
    return ModelFolder(path, tokenizer_path)


def locate_tokenizer(name: str) -> ModelFolder:
    """Finds a tokenizer, without downloading weights. A file stands for its folder, unless it is GGUF."""
    return ModelFolder(_find_tokenizer(name))


def _find_tokenizer(name: str) -> Path:
    path = Path(name).expanduser()
    if os.path.isfile(path) and path.suffix != ".gguf":
        name = str(path.absolute().parent)
    return _find(name, None, before_weights=None, check_architecture=_any_architecture)


def _find(
    model: str,
    revision: str | None,
    before_weights: Callable[[Path], object] | None,
    check_architecture: hub.CheckArchitecture,
) -> Path:
    """Without `before_weights`, a hub folder's weights are not downloaded."""
    path = Path(model).expanduser()
    if model and os.path.isdir(path):
        files = sorted({part_names(file.name)[0] for file in path.glob("*.gguf")})
        files = [name for name in files if not _COMPANION.search(name)] or files
        if not files or ((path / "config.json").exists() and any(path.glob("*.safetensors"))):
            return path.resolve()
        if len(files) > 1:
            raise SetupError(f"{model} holds several GGUF files; name one, such as {path / files[0]}")
        return _gguf(path / files[0])
    if os.path.isfile(path):
        return _gguf(path)
    if found := _HUB_FILE.fullmatch(model):
        return _gguf(hub.find_gguf(found[1], part_names(found[2]), revision, check_architecture))
    if not _HUB_ID.fullmatch(model) or model.endswith(".gguf"):
        raise SetupError(f"{model!r} is neither a folder, a file nor a Hugging Face id such as owner/name")
    return hub.find_folder(model, revision, before_weights)


def _gguf(path: Path) -> Path:
    """Checks a GGUF file, and returns the path of its first part.

    Links stay unresolved, since the parts of a split file are found by their names.
    """
    try:
        with path.open("rb") as file:
            head = file.read(64)
    except OSError as error:
        raise SetupError(f"{path} cannot be read: {error.strerror}") from error
    refuse_lfs_pointer(path, head)
    if not head.startswith(b"GGUF"):
        raise SetupError(
            f"{path} is a file, but not a GGUF one; give the folder that holds config.json and the weights"
        )
    first = path.absolute().with_name(part_names(path.name)[0])
    read_header(first)  # Fills the disk cache, so that the workers need not each parse it.
    return first
