"""Writes a model's packed weights, with its other files, as a folder that can be served."""

import os
import shutil
import tempfile
from pathlib import Path

from elinvar.backend.cpu import CpuBackend
from elinvar.checkpoint.folder import PACKED_FILE, SIDE_FILES, ModelFolder
from elinvar.errors import SetupError
from elinvar.frontend.progress import progress_bar
from elinvar.model.loading import converted
from elinvar.model.loading.loader import find_model, load_model
from elinvar.model.loading.packing import CheckpointWeights
from elinvar.request.options import EngineOptions
from elinvar.text.tokenizer import Tokenizer


def convert_model(model: str, output: Path, options: EngineOptions) -> int:
    """Writes the folder, which appears whole or not at all, and returns its weights' size in bytes."""
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise SetupError(f"{output} already exists and is not an empty folder; remove it or choose another")
    source = find_model(model, options.revision, options.tokenizer)
    if source.is_converted:
        raise SetupError(f"{model} is already converted; convert the original model instead")
    with progress_bar("Converting") as on_progress:
        weights = load_model(source, CpuBackend(options.threads), options.quantization, on_progress).weights
    assert isinstance(weights, CheckpointWeights)
    Tokenizer(source)  # A folder that could not be served is not worth writing.

    target = output.resolve()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as scratch:
            draft = Path(scratch) / "model"
            draft.mkdir()
            converted.save(weights, draft / PACKED_FILE)
            for name in SIDE_FILES:
                _copy(source, name, draft / name)
            for path in (*draft.rglob("*"), draft):
                _sync(path)
            draft.rename(target)
        _sync(target.parent)
    except OSError as error:
        raise SetupError(f"{output} could not be written: {error}") from error
    return (target / PACKED_FILE).stat().st_size


def _copy(source: ModelFolder, name: str, target: Path) -> None:
    if source.file(name).exists():
        target.parent.mkdir(exist_ok=True)
        shutil.copyfile(source.file(name), target)
    elif (text := source.read_text(name)) is not None:
        target.write_text(text, encoding="utf-8")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
