"""Which of the engine's flags each served model gets.

A flag goes to every model that it fits, and `--set NAME.FLAG=VALUE` gives one model its own.
"""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import cyclopts

from elinvar.checkpoint.folder import ModelFolder
from elinvar.errors import SetupError
from elinvar.frontend.updates.adapters import find_with_adapters
from elinvar.model.loading.loader import read_model, task_of
from elinvar.model.pooler import Pooler
from elinvar.request.options import EngineOptions, flag
from elinvar.server.model_names import short_name

_log = logging.getLogger(__name__)

_OPTIONS = {option.name: option for option in fields(EngineOptions)}
_SETTING = re.compile(r"(?P<name>[^=]+)\.(--)?(?P<option>[a-z_-]+)=(?P<value>.*)", re.DOTALL)
_OF_ONE_MODEL = ("revision", "task", "tokenizer")
_OF_ONE_GENERATOR = ("chat_template", "draft_model", "lora_modules")
_OF_GENERATORS = (
    *_OF_ONE_GENERATOR,
    "allow_empty",
    "attention",
    "generation_config",
    "kv_cache_dtype",
    "kv_cache_tokens",
    "logprobs_mode",
    "prefill_policy",
    "prefix_cache_dir",
    "prefix_cache_dir_gb",
    "speculate",
    "state_snapshots",
    "template_date",
)
_OF_THE_SERVER = ("memory_gb",)


@dataclass
class _Model:
    """Its files are found only if a flag depends on them."""

    name: str
    source: str
    own: dict[str, Any]
    """What --set gives it."""

    @cached_property
    def folder(self) -> ModelFolder:
        own = self.own
        try:
            finding = EngineOptions(**{name: own[name] for name in _OF_ONE_MODEL if name in own})
            return find_with_adapters(self.source, finding).folder
        except SetupError as error:
            raise SetupError(f"{self.name}: {error}") from error

    @property
    def generates(self) -> bool:
        return (self.own.get("task") or task_of(self.folder)) == "generate"

    @cached_property
    def max_length(self) -> int:
        model = read_model(self.folder, None, self.own.get("task"))
        return model.settings.max_length if isinstance(model, Pooler) else model.max_positions


def with_options(
    sources: Mapping[str, str], engine: EngineOptions, settings: Sequence[str]
) -> dict[str, tuple[str, EngineOptions]]:
    """Each name's model and options. `engine` has the plain flags, and `settings` the values of --set."""
    models = [_Model(name, source, {}) for name, source in sources.items()]
    for setting in settings:
        _apply(setting, models)

    shared: dict[str, dict[str, Any]] = {name: {} for name in sources}
    for option, described in _OPTIONS.items():
        value = getattr(engine, option)
        if value != described.default:
            for model in _takers(option, value, models) if len(models) > 1 else models:
                shared[model.name][option] = value
    return {model.name: (model.source, _options(model, shared[model.name])) for model in models}


def _options(model: _Model, shared: dict[str, Any]) -> EngineOptions:
    try:
        return EngineOptions(**shared | model.own)
    except SetupError as error:
        raise SetupError(f"{model.name}: {error}") from error


def _takers(option: str, value: Any, models: list[_Model]) -> list[_Model]:
    """Those of several models that a plain flag fits."""
    spelling = f"--set NAME.{flag(option).removeprefix('--')}=VALUE"
    if option in _OF_ONE_MODEL:
        raise SetupError(f"{flag(option)} describes one model; with several, say which, by {spelling}")
    models = [model for model in models if option not in model.own]
    if not models:
        raise SetupError(f"{flag(option)} has no effect, since --set gives every model its own")
    if option == "max_model_len":
        for model in models:
            if model.max_length < value:
                _log.warning("%s keeps its own limit of %d tokens", model.name, model.max_length)
        return [model for model in models if model.max_length >= value]
    if option == "quantization":
        return _unconverted(models)
    if option not in _OF_GENERATORS:
        return models

    generators = [model for model in models if model.generates]
    if not generators:
        raise SetupError(
            f"{flag(option)} goes to text generators, and finds none; name a model by {spelling}"
        )
    if option in _OF_ONE_GENERATOR and len(generators) > 1:
        raise SetupError(f"{flag(option)} describes one text generator; say which, by {spelling}")
    return generators


def _unconverted(models: list[_Model]) -> list[_Model]:
    """If all are converted, each checks for itself that it has the recipe."""
    originals = [model for model in models if not model.folder.is_converted]
    for model in models:
        if originals and model not in originals:
            _log.warning("%s keeps the quantization that it was converted with", model.name)
    return originals or models


def _apply(setting: str, models: list[_Model]) -> None:
    """Gives a model the value of one --set."""
    parts = _SETTING.fullmatch(setting)
    if not parts:
        raise SetupError(f"--set takes NAME.FLAG=VALUE, as in --set ranker.task=rerank; not {setting!r}")
    model = _named(parts["name"], models)
    option = parts["option"].replace("-", "_")
    if option not in _OPTIONS or option in _OF_THE_SERVER:
        raise SetupError(f"--set takes the flags of one model's engine, and {flag(option)} is none of them")
    if option == "lora_modules":
        model.own[option] = [*model.own.get(option, ()), parts["value"]]
        _options(model, {})
        return
    if option in model.own:
        raise SetupError(f"--set gives {model.name} its {flag(option)} twice")
    described = _OPTIONS[option]
    try:
        value = cyclopts.convert(described.type, [parts["value"]]) if parts["value"] else described.default
    except cyclopts.CycloptsError:
        value = parts["value"]  # `EngineOptions` refuses it, and says what it takes.
    model.own[option] = value
    _options(model, {})


def _named(name: str, models: list[_Model]) -> _Model:
    found = [model for model in models if model.name == name]
    found = found or [model for model in models if short_name(model.name) == name]
    if len(found) != 1:
        names = ", ".join(model.name for model in models)
        raise SetupError(f"--set names {name!r}, which must be one of {names}")
    return found[0]
