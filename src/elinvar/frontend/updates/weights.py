"""Takes new weights into a snapshot, beside the served model's own config, tokenizer and templates."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.numpy import save_file

from elinvar.checkpoint.adapter_files import is_adapter
from elinvar.checkpoint.confinement import Confinement
from elinvar.checkpoint.folder import INDEX_FILE, PACKED_FILE, SINGLE_FILE, ModelFolder, read_file
from elinvar.checkpoint.gguf.header import part_names
from elinvar.checkpoint.locate import locate
from elinvar.checkpoint.tensors import read_index
from elinvar.errors import SetupError
from elinvar.frontend.updates.catalog import WeightSet
from elinvar.frontend.updates.snapshot import Snapshot
from elinvar.frontend.updates.tensors import Source, as_arrays
from elinvar.model.loading.architecture import read_config
from elinvar.model.loading.loader import read_model
from elinvar.request.events import EngineInfo
from elinvar.request.fingerprint import differing_files
from elinvar.request.options import EngineOptions
from elinvar.text.tokenizer import Tokenizer
from elinvar.worker.messages import WeightsSource

_CONFIG = "config.json"
_IN_MEMORY = "the given tensors"


def take_weights(
    source: Source,
    served: ModelFolder,
    options: EngineOptions,
    info: EngineInfo,
    confinement: Confinement,
    parent: Path | None,
) -> WeightSet:
    """Checks the config, and the workers check the tensors. The snapshot's large files are still links."""
    path = confinement.find(os.fspath(source)) if isinstance(source, str | os.PathLike) else None
    if served.is_gguf != bool(path and path.is_file()):
        needed = "a GGUF file" if served.is_gguf else "a folder of safetensors"
        raise SetupError(f"the model is served from {needed}, so its new weights must be that too")
    try:
        snapshot = Snapshot(parent)
        try:
            with naming_origin(snapshot, source):
                found = _fill(snapshot, path or source, served, options, confinement)
                if served.is_gguf:
                    _check_same_text(locate(found.model, None, found.tokenizer), options, info)
                return WeightSet(found, snapshot)
        except BaseException:
            snapshot.remove()
            raise
    except (OSError, SafetensorError) as error:
        raise SetupError(f"the weights could not be written to {parent or 'TMPDIR'}: {error}") from error


@contextmanager
def naming_origin(snapshot: Snapshot, source: Source) -> Iterator[None]:
    """Errors name what the user gave, and not its copy."""
    try:
        yield
    except SetupError as error:
        origin = _IN_MEMORY
        if isinstance(source, str | os.PathLike):
            origin = os.fspath(source)
            origin = os.path.dirname(origin) if origin.endswith(".gguf") else origin
        raise SetupError(str(error).replace(str(snapshot.path), origin)) from None


def _fill(
    snapshot: Snapshot, source: Source, served: ModelFolder, options: EngineOptions, confinement: Confinement
) -> WeightsSource:
    if isinstance(source, Path) and served.is_gguf:
        names = part_names(source.name)
        for name in names:
            snapshot.link(confinement.file(source.with_name(name)), name)
        _check_same_model(locate(str(snapshot.path / names[0])), served, options)
        tokenizer = str(served.tokenizer_path) if served.tokenizer_path else None
        return WeightsSource(str(snapshot.path / names[0]), tokenizer=tokenizer)

    if isinstance(source, Path):
        _link_folder(snapshot, source, served, options, confinement)
    else:
        assert not isinstance(source, str | os.PathLike)
        save_file(as_arrays(source), snapshot.path / SINGLE_FILE)
    for file, data in served.side_files().items():
        snapshot.write(file, data)
    return WeightsSource(str(snapshot.path))


def _link_folder(
    snapshot: Snapshot, path: Path, served: ModelFolder, options: EngineOptions, confinement: Confinement
) -> None:
    if is_adapter(path):
        raise SetupError(f"{path} is a LoRA adapter, not whole weights; load it as an adapter")
    for name in (_CONFIG, INDEX_FILE):
        if (data := read_file(confinement.file(path / name))) is not None:
            snapshot.write(name, data)
    folder = ModelFolder(snapshot.path)
    if folder.has(_CONFIG):
        _check_same_model(folder, served, options)
    if os.path.lexists(path / PACKED_FILE):
        names = {PACKED_FILE}
    else:
        names = set(read_index(folder).values()) if folder.has(INDEX_FILE) else {SINGLE_FILE}
    for name in sorted(names):
        snapshot.link(confinement.file(path / name), name)


def _check_same_model(folder: ModelFolder, served: ModelFolder, options: EngineOptions) -> None:
    def describe(each: ModelFolder) -> dict[str, Any]:
        model = read_model(each, options.max_model_len, "generate")
        return {"quantization_config": read_config(each).get("quantization_config"), **model.describe()}

    if difference := _first_difference("model", describe(folder), describe(served)):
        raise SetupError(f"{folder.path} is another model than the one that is served: {difference}")


def _check_same_text(folder: ModelFolder, options: EngineOptions, info: EngineInfo) -> None:
    """A GGUF file brings its own tokenizer and template."""
    if parts := differing_files(info.fingerprint, folder, Tokenizer(folder), options):
        raise SetupError(f"{folder.path} has another {' and '.join(parts)} than the model that is served")


def _first_difference(name: str, new: Any, old: Any) -> str | None:
    if new == old:
        return None
    if isinstance(new, dict) and isinstance(old, dict):
        inner = (_first_difference(key, new.get(key), old.get(key)) for key in new | old)
    elif isinstance(new, list) and isinstance(old, list):
        if len(new) != len(old):
            return f"it has {len(new)} {name}, not {len(old)}"
        inner = (_first_difference(name, *pair) for pair in zip(new, old, strict=True))
    else:
        return f"its {name} is {str(new)[:80]}, not {str(old)[:80]}"
    return next(filter(None, inner), None)
