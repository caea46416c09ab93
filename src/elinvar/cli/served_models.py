"""The models on the command line of `serve`, and their names."""

import os
from collections.abc import Sequence

from elinvar.errors import SetupError
from elinvar.server.model_names import untagged
from elinvar.server.typed_settings import trimmed

_PATH_STARTS = ("/", ".", "~")


def named_models(words: Sequence[str], served_model_name: str | None) -> dict[str, str]:
    """Each model's hub id, folder or file by its name in the API, from words MODEL or NAME=MODEL."""
    pairs = [_split(word) for word in words]
    if served_model_name:
        given_name, model = pairs[0]
        if len(pairs) > 1:
            raise SetupError(
                f"--served-model-name names a single model; with several, write {served_model_name}={model}"
            )
        if given_name not in (None, served_model_name):
            raise SetupError(f"{words[0]} has a name already; leave out --served-model-name")
        return {served_model_name: model}

    models: dict[str, str] = {}
    for given_name, model in pairs:
        name = given_name or model
        if untagged(name) in map(untagged, models):
            raise SetupError(
                f"two models are named {untagged(name)!r}; leave one out, or give each its own name with "
                "NAME=MODEL"
            )
        models[name] = model
    return models


def _split(word: str) -> tuple[str | None, str]:
    name, equals, model = word.partition("=")
    if not equals or word.startswith(_PATH_STARTS) or os.path.exists(word):
        return None, word
    name = trimmed(name)
    if not (name and model):
        raise SetupError(
            f"{word!r} lacks its {'model' if name else 'name'}; write NAME=MODEL, without spaces"
        )
    if not name.isprintable():
        raise SetupError(f"the name {name!r} has a line break or an invisible character")
    return name, model
