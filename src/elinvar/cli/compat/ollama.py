"""The variables of `ollama serve`. It has no flags, so any that are given are ours."""

import ipaddress
import os
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from urllib.parse import urlsplit

from elinvar.cli.compat.translation import Translation
from elinvar.errors import SetupError

_PORTS = {None: 11434, "http": 80}
"""By the scheme in OLLAMA_HOST."""
_COUNTS = {
    "OLLAMA_CONTEXT_LENGTH": "--max-model-len",
    "OLLAMA_NUM_PARALLEL": "--max-num-seqs",
    "OLLAMA_MAX_QUEUE": "--max-queued-requests",
}
_KV_CACHE_TYPES = {"f16": "f16", "q8_0": "int8", "q4_0": "int8"}
# Ollama always allows the pages of this machine, and desktop applications.
_LOCAL_ORIGINS = (
    *(
        f"{scheme}://{host}{port}"
        for host in ("localhost", "127.0.0.1")
        for scheme in ("http", "https")
        for port in ("", ":*")
    ),
    *(f"{scheme}://*" for scheme in ("app", "file", "tauri", "vscode-webview", "vscode-file")),
)
_BY_MEMORY = "a model stays in memory until another needs the room (--memory-gb)"
_WHY_NO_EFFECT = {
    "OLLAMA_KEEP_ALIVE": _BY_MEMORY,
    "OLLAMA_MAX_LOADED_MODELS": _BY_MEMORY,
    "OLLAMA_MODELS": "the models are those on the command line; HF_HOME says where downloads go",
    "OLLAMA_API_KEY": "it is for clients; to ask them for a key, set ELINVAR_API_KEY",
    "OLLAMA_DEBUG_LOG_REQUESTS": "every request is logged, and --log-prompts adds its prompt",
}


def translate(words: Sequence[str]) -> Translation:
    models = list(takewhile(lambda word: not word.startswith("-"), words))
    own_flags = list(words[len(models) :])
    variables = _variables()
    result = Translation({}, [_checked(model) for model in models])
    if _is_on(variables.pop("OLLAMA_AUTH", "0")):
        raise SetupError("OLLAMA_AUTH is not supported; unset it, and give a key in ELINVAR_API_KEY")

    host, port = _address(variables.pop("OLLAMA_HOST", ""))
    # Ollama's models carry their makers' sampling settings.
    flags: dict[str, object] = {
        "--host": host,
        "--port": port,
        "--like-ollama": True,
        "--generation-config": True,
    }
    for name, flag in _COUNTS.items():
        flags[flag] = _count(name, variables.pop(name, "0")) or None
    if kind := variables.pop("OLLAMA_KV_CACHE_TYPE", "").lower():
        if kind not in _KV_CACHE_TYPES:
            raise SetupError(
                f"OLLAMA_KV_CACHE_TYPE must be one of {', '.join(_KV_CACHE_TYPES)}, not {kind!r}"
            )
        flags["--kv-cache-dtype"] = _KV_CACHE_TYPES[kind]
        if kind != _KV_CACHE_TYPES[kind]:
            result.notes.append(f"OLLAMA_KV_CACHE_TYPE={kind} becomes Elinvar's own {_KV_CACHE_TYPES[kind]}")
    overruled = {word.partition("=")[0].replace("--no-", "--", 1) for word in own_flags}
    for flag, value in flags.items():
        result.add(flag, None if flag in overruled else value)
    result.add("--allowed-origins", _origins(variables.pop("OLLAMA_ORIGINS", "")))
    result.arguments += _without_key(own_flags, result)
    result.notes += _notes_on_unused(variables)
    return result


def _variables() -> dict[str, str]:
    """Those that are set. Ollama takes away spaces and quotes around a value."""
    given = {name: value.strip().strip("\"'") for name, value in sorted(os.environ.items())}
    return {name: value for name, value in given.items() if name.startswith("OLLAMA_") and value}


def _checked(model: str) -> str:
    """Refuses what can only be the name of a model in Ollama's registry."""
    if "=" not in model and not os.path.exists(model) and (":" in model or "/" not in model):
        raise SetupError(
            f"{model!r} is no file or folder, and Ollama's registry and store are not read. Give "
            f"{model}=MODEL, where MODEL is a Hugging Face id, a folder or a GGUF file"
        )
    return model


def _address(given: str) -> tuple[str, int]:
    """The host and the port in OLLAMA_HOST, which may have either, a scheme, and a path."""
    scheme, has_scheme, rest = given.rpartition("://")
    if has_scheme and scheme.lower() != "http":
        raise SetupError(
            f"OLLAMA_HOST is {given!r}; give an address such as 0.0.0.0:11434, and for TLS also "
            "--ssl-certfile and --ssl-keyfile"
        )
    usual_port = _PORTS[scheme.lower() or None]
    authority = rest.partition("/")[0]
    with suppress(ValueError):
        return str(ipaddress.ip_address(authority)), usual_port
    try:
        parts = urlsplit(f"//{authority}")
        port = usual_port if parts.port is None else parts.port
    except ValueError:
        raise SetupError(f"OLLAMA_HOST must be an address such as 0.0.0.0:11434, not {given!r}") from None
    # A port without a host means every address.
    return parts.hostname or ("0.0.0.0" if authority else "127.0.0.1"), port


def _count(name: str, value: str) -> int:
    """0 leaves the choice to the server."""
    if not value.isdecimal():
        raise SetupError(f"{name} must be a whole number, not {value!r}")
    return int(value)


def _is_on(value: str) -> bool:
    return value.lower() not in ("0", "f", "false")


def _origins(given: str) -> str:
    listed = given.replace(",", " ").split()
    return "*" if "*" in listed else ",".join(dict.fromkeys([*listed, *_LOCAL_ORIGINS]))


def _without_key(words: list[str], result: Translation) -> list[str]:
    """The flags, less the API key, which moves into the environment so that it is not printed."""
    kept = []
    rest = iter(words)
    for word in rest:
        flag, equals, value = word.partition("=")
        if flag == "--api-key":
            result.environment["ELINVAR_API_KEY"] = value if equals else next(rest, "")
            result.notes.append("--api-key is passed on as ELINVAR_API_KEY")
        else:
            kept.append(word)
    return kept


def _notes_on_unused(variables: dict[str, str]) -> list[str]:
    notes = [f"{name} has no effect: {why}" for name, why in _WHY_NO_EFFECT.items() if name in variables]
    if others := [name for name in variables if name not in _WHY_NO_EFFECT]:
        notes.append(f"These have no meaning here, and are ignored: {' '.join(others)}")
    return notes
