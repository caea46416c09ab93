"""The defaults for the sampling settings that a request leaves out."""

from typing import Any

from elinvar.checkpoint.folder import ModelFolder
from elinvar.errors import RequestError, SetupError
from elinvar.request.options import EngineOptions
from elinvar.sampling.params import SamplingParams

_MODEL_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "typical_p", "repetition_penalty")


def sampling_defaults(folder: ModelFolder, options: EngineOptions) -> dict[str, Any]:
    is_processed = options.logprobs_mode.startswith("processed")
    return _of_model(folder, options) | ({"logprobs_mode": "processed"} if is_processed else {})


def _of_model(folder: ModelFolder, options: EngineOptions) -> dict[str, Any]:
    """The settings that the model's generation_config.json asks for, under --generation-config."""
    if not options.generation_config:
        return {}
    stored = folder.generation_config
    defaults = {name: stored[name] for name in _MODEL_DEFAULTS if stored.get(name) is not None}
    if stored.get("max_new_tokens") is not None:
        defaults["max_tokens"] = stored["max_new_tokens"]
    if stored.get("do_sample") is False:
        defaults["temperature"] = 0.0
    try:
        SamplingParams(**defaults)
    except RequestError as error:
        raise SetupError(f"in {folder.path / 'generation_config.json'}, {error}") from error
    return defaults
