"""Writes a model's packed weights, with its other files, as a folder that can be served."""

import os
import shutil
import tempfile
from pathlib import Path

from elinvar.backend.cpu import CpuBackend
from elinvar.checkpoint.folder import SIDE_FILES
from elinvar.checkpoint.locate import locate
from elinvar.checkpoint.tensors import PACKED_FILE
from elinvar.engine.options import EngineOptions
from elinvar.engine.progress import progress_bar
from elinvar.errors import SetupError
from elinvar.model import converted
from elinvar.model.loader import load_model
from elinvar.model.weights import CheckpointWeights
from elinvar.text.tokenizer import Tokenizer


def convert_model(model: str, output: Path, options: EngineOptions) -> int:
    """The folder appears whole or not at all. Returns the size of its weights."""
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise SetupError(f"{output} already exists and is not an empty folder; remove it or choose another")
    source = locate(model, options.revision)
    if (source.path / PACKED_FILE).exists():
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
                if (source.path / name).exists():
                    shutil.copyfile(source.path / name, draft / name)
            for path in (*draft.iterdir(), draft):
                _sync(path)
            draft.rename(target)
        _sync(target.parent)
    except OSError as error:
        raise SetupError(f"{output} could not be written: {error}") from error
    return (target / PACKED_FILE).stat().st_size


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
