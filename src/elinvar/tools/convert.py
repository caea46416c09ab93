"""Writes a model's packed weights, with its other files, as a folder that can be served."""

import json
from pathlib import Path

from elinvar.backend.cpu import CpuBackend
from elinvar.checkpoint.folder import PACKED_FILE, SIDE_FILES
from elinvar.errors import SetupError
from elinvar.frontend.progress import progress_bar
from elinvar.model.loading import converted
from elinvar.model.loading.architecture import read_config
from elinvar.model.loading.loader import find_model, load_model
from elinvar.model.loading.packing import CheckpointWeights
from elinvar.request.options import EngineOptions
from elinvar.text.tokenizer import Tokenizer
from elinvar.tools.drafts import draft_of, remove_abandoned_drafts


def convert_model(model: str, output: Path, options: EngineOptions) -> int:
    """Writes the folder, which appears whole or not at all, and returns its weights' size in bytes."""
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise SetupError(f"{output} already exists and is not an empty folder; remove it or choose another")
    target = output.resolve()
    remove_abandoned_drafts(target)
    source = find_model(model, options.revision, options.tokenizer)
    if source.is_converted:
        raise SetupError(f"{model} is already converted; convert the original model instead")
    Tokenizer(source)  # A folder that could not be served is not worth writing.
    with progress_bar("Converting") as on_progress:
        backend = CpuBackend(options.threads)
        weights = load_model(
            source, backend, options.quantization, on_progress, widen=options.widen_weights
        ).weights
    assert isinstance(weights, CheckpointWeights)

    try:
        with draft_of(target) as draft:
            converted.save(weights, draft / PACKED_FILE)
            for name in SIDE_FILES:
                if (data := source.read_bytes(name)) is not None:
                    (draft / name).parent.mkdir(exist_ok=True)
                    (draft / name).write_bytes(data)
            if source.is_gguf:
                (draft / "config.json").write_text(json.dumps(read_config(source)))
    except OSError as error:
        raise SetupError(f"{output} could not be written: {error.strerror}") from error
    return (target / PACKED_FILE).stat().st_size
