"""Finds adapters and their base models, and reads an adapter for the model that is served."""

import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from elinvar.checkpoint.adapter_files import StoredAdapter, is_adapter, read_adapter, read_adapter_config
from elinvar.checkpoint.confinement import Confinement
from elinvar.checkpoint.folder import ModelFolder
from elinvar.checkpoint.locate import locate
from elinvar.errors import SetupError
from elinvar.frontend.updates.tensors import Source, as_arrays
from elinvar.model.adapter import Adapter
from elinvar.model.loading.adapters import AdapterTarget, fit_adapter
from elinvar.model.loading.architecture import left_out_tensors, read_decoder
from elinvar.model.loading.loader import find_model, task_of
from elinvar.model.loading.peft_config import PeftConfig
from elinvar.request.events import EngineInfo
from elinvar.request.options import EngineOptions
from elinvar.system import available_memory

_log = logging.getLogger(__name__)


class FoundModel(NamedTuple):
    model: str
    """The one that was given, or the base of the adapter that was."""
    options: EngineOptions
    folder: ModelFolder
    adapters: dict[str | None, Path]
    """By name. The one that was given as the model has none."""


def find_with_adapters(model: str, options: EngineOptions) -> FoundModel:
    """It may download. An adapter whose config is not supported is refused before its base is looked for."""
    adapters: dict[str | None, Path] = {name: _find_adapter(each) for name, each in options.adapters.items()}
    folder = find_model(model, options.revision, options.tokenizer, options.task)
    if is_adapter(folder.root):
        adapters[None] = folder.root
        model, options = _base_of(model, folder, options)
        try:
            folder = find_model(model, options.revision, options.tokenizer, options.task)
        except SetupError as error:
            cure = f"name the base yourself, with --lora-modules NAME={adapters[None]}"
            raise SetupError(f"the adapter's base cannot be used ({error}); {cure}") from error
    if adapters:
        check_updatable(folder, options, "LoRA adapters")
    return FoundModel(model, options, folder, adapters)


def check_updatable(folder: ModelFolder, options: EngineOptions, what: str) -> None:
    if options.device == "cuda":
        raise SetupError(f"{what} are not supported with --device cuda")
    if (task := options.task or task_of(folder)) != "generate":
        raise SetupError(f"{what} are for models that generate, and this one's task is {task}")


def take_adapter(
    source: Source,
    config: object,
    served: ModelFolder,
    options: EngineOptions,
    info: EngineInfo,
    confinement: Confinement,
) -> Adapter:
    """`config` goes with tensors: a `LoraConfig`, or what adapter_config.json would hold."""
    if isinstance(source, str | os.PathLike):
        if config is not None:
            raise SetupError("config goes only with tensors; a folder has its own")
        stored = read_adapter(confinement.find(os.fspath(source)), available_memory(), confinement)
    else:
        stored = StoredAdapter("in memory", _as_mapping(config), as_arrays(source))
    decoder = read_decoder(served, options.max_model_len)
    left_out = left_out_tensors(served, len(decoder.layers))
    adapter = fit_adapter(stored, AdapterTarget(decoder, left_out, info.is_quantized, info.table_digests))
    _warn_of_another_base(stored, served)
    return adapter


def _find_adapter(source: str) -> Path:
    path = Path(source).expanduser()
    if not os.path.exists(path):
        path = locate(source).root
    PeftConfig(source, read_adapter_config(path))
    return path.resolve()


def _base_of(model: str, adapter: ModelFolder, options: EngineOptions) -> tuple[str, EngineOptions]:
    """The base, with the adapter's own tokenizer and chat template if it was saved with them."""
    config = read_adapter_config(adapter.root)
    if not (base := PeftConfig(model, config).base_model):
        raise SetupError(
            f"the adapter {model} does not name its base; give that, and --lora-modules NAME={model}"
        )
    revision = config.get("revision")
    has_tokenizer = any(map(adapter.has, ("tokenizer.json", "tokenizer.model", "vocab.json")))
    tokenizer = options.tokenizer or (str(adapter.root) if has_tokenizer else None)
    return base, replace(options, revision=str(revision) if revision else None, tokenizer=tokenizer)


def _as_mapping(config: Any) -> Mapping[str, Any]:
    config = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(config, Mapping):
        raise SetupError(
            "an adapter's tensors need its config: a LoraConfig, or a dict with r and lora_alpha"
        )
    return config


def _warn_of_another_base(stored: StoredAdapter, served: ModelFolder) -> None:
    """Shapes cannot tell fine-tunes of one model apart, and names cannot tell a copy from another model."""
    base = str(stored.config.get("base_model_name_or_path") or "").rstrip("/")
    name = base.rpartition("/")[2].lower()
    # The hub's cache has the folder models--OWNER--NAME.
    is_same = any(part.lower().rpartition("--")[2] == name for part in served.root.parts)
    if name and not is_same and not (served.is_gguf and served.root.name.lower().startswith(name)):
        _log.warning(
            "The adapter %r was trained on %r; check that this is the same model", stored.origin, base[:200]
        )
