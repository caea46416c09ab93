"""Writes a model's packed weights, with its other files, as a folder that can be served."""

import json
from contextlib import suppress
from pathlib import Path

from elinvar.backend.cpu import CpuBackend
from elinvar.checkpoint.folder import PACKED_FILE, ModelFolder
from elinvar.errors import SetupError
from elinvar.frontend.progress import progress_bar
from elinvar.model.loading import converted
from elinvar.model.loading.architecture import read_config
from elinvar.model.loading.loader import find_model, load_model
from elinvar.model.loading.packing import CheckpointWeights
from elinvar.model.loading.tasks import TASK_KEY, task_of
from elinvar.model.pooling_settings import Task
from elinvar.request.options import EngineOptions
from elinvar.text.tokenizer import Tokenizer
from elinvar.tools.drafts import draft_of, remove_abandoned_drafts


def convert_model(model: str, output: Path, options: EngineOptions) -> int:
    """Writes the folder, which appears whole or not at all, and returns its weights' size in bytes."""
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise SetupError(f"{output} already exists and is not an empty folder; remove it or choose another")
    target = output.resolve()
    remove_abandoned_drafts(target)
    source = find_model(model, options.revision, options.tokenizer, options.task)
    if source.is_converted:
        raise SetupError(f"{model} is already converted; convert the original model instead")
    Tokenizer(source)  # A folder that could not be served is not worth writing.
    with progress_bar("Converting") as on_progress:
        backend = CpuBackend(options.threads)
        weights = load_model(
            source, backend, options.quantization, on_progress, widen=options.widen_weights, task=options.task
        ).weights
    assert isinstance(weights, CheckpointWeights)

    subfolder = source.path.relative_to(source.root)
    files = source.side_files()
    if (stated_task := _stated_task(source, options.task)) or source.is_gguf:
        files[subfolder / "config.json"] = json.dumps(read_config(source) | stated_task).encode()
    try:
        with draft_of(target) as draft:
            for path, data in files.items():
                (draft / path).parent.mkdir(parents=True, exist_ok=True)
                (draft / path).write_bytes(data)
            converted.save(weights, draft / subfolder / PACKED_FILE)
    except OSError as error:
        raise SetupError(f"{output} could not be written: {error.strerror}") from error
    return (target / subfolder / PACKED_FILE).stat().st_size


def _stated_task(source: ModelFolder, task: Task | None) -> dict[str, Task]:
    """What config.json must add for the folder to be served for `task` by default."""
    with suppress(SetupError):  # Some models are served only if a task is named.
        if task == task_of(source):
            return {}
    return {TASK_KEY: task} if task else {}
