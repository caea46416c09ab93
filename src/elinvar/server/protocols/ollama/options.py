"""Ollama's `options`, as sampling settings."""

from elinvar.errors import RequestError
from elinvar.sampling import checks
from elinvar.server.preparation.served_model import ServedModel
from elinvar.server.protocols.openai.bodies import as_integer, without_empty
from elinvar.server.serializing import Json

_SETTINGS = {
    "frequency_penalty": "frequency_penalty",
    "min_p": "min_p",
    "num_predict": "max_tokens",
    "presence_penalty": "presence_penalty",
    "repeat_penalty": "repetition_penalty",
    "seed": "seed",
    "stop": "stop",
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "typical_p": "typical_p",
}
"""By option: the setting that it stands for."""
FIELD_NAMES = {setting: f"options.{option}" for option, setting in _SETTINGS.items()}

_NEUTRAL = {"mirostat": 0, "tfs_z": 1, "vocab_only": False}
"""Options that would change the answer and are not obeyed, each with the value that changes nothing."""
_PENALTIES = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
"""The same for the settings that `_PENALTY_OPTIONS` modify."""
_PENALTY_OPTIONS = ("repeat_last_n", "penalize_newline")
# Hints for the hardware, and options that only tune what is never done here.
_WITHOUT_EFFECT = (
    *("draft_num_predict", "embedding_only", "f16_kv", "logits_all", "low_vram", "main_gpu", "num_batch"),
    *("num_gpu", "num_thread", "numa", "use_mlock", "use_mmap"),
    *("mirostat_eta", "mirostat_tau", "num_keep"),
)
_KNOWN = frozenset((*_SETTINGS, *_NEUTRAL, *_PENALTY_OPTIONS, *_WITHOUT_EFFECT))
# -1 stands for no limit, and -2 for what the context holds. Here those are the same.
_UNLIMITED = (-1, -2)


def given_options(served: ServedModel, options: Json | None) -> Json:
    """The options that have a value. `num_ctx`, and any that Ollama does not know either, are logged."""
    given = {name: as_integer(value) for name, value in (options or {}).items() if value is not None}
    for name in given:
        if name not in _KNOWN:
            served.left_out.add(f"options.{name}")
    return given


def sampling_settings(served: ServedModel, options: Json | None) -> Json:
    """Arguments for the input processor's `params`. What is left out has the default of every route."""
    given = given_options(served, options)
    for name, neutral in _NEUTRAL.items():
        if given.get(name, neutral) != neutral:
            raise RequestError(f"options.{name}", "is not supported; leave it out")
    settings = {setting: given.get(option) for option, setting in _SETTINGS.items()}
    settings["stop"] = without_empty(settings["stop"])
    if settings["seed"] == -1:
        settings["seed"] = None
    if settings["max_tokens"] in _UNLIMITED:
        settings["max_tokens"] = served.info.max_model_len
    return settings | _penalties(served, given, settings)


def _penalties(served: ServedModel, given: Json, settings: Json) -> Json:
    """Obeys or refuses the options that say which tokens the penalties apply to."""
    window = checks.integer("options.repeat_last_n", given.get("repeat_last_n", -1), -1)
    if window == 0:
        return _PENALTIES
    params = served.input_processor.params(**{name: settings[name] for name in _PENALTIES})
    if all(getattr(params, name) == neutral for name, neutral in _PENALTIES.items()):
        return {}
    if 0 < window < served.info.max_model_len:
        raise RequestError(
            "options.repeat_last_n",
            "is not supported with a penalty, since penalties have no window; leave it out, or give -1 or 0",
        )
    if given.get("penalize_newline") is False:
        raise RequestError("options.penalize_newline", "cannot be false with a penalty; leave it out")
    return {}
