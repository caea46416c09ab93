"""Turns a hub id or a path into a folder on this machine."""

import json
import os
import re
from pathlib import Path

from elinvar.checkpoint.folder import SIDE_FILES, ModelFolder
from elinvar.checkpoint.tensors import INDEX_FILE, PACKED_FILE, SINGLE_FILE
from elinvar.errors import SetupError

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def locate(model: str, revision: str | None = None, tokenizer: str | None = None) -> ModelFolder:
    return ModelFolder(
        _find(model, revision, weights=True), locate_tokenizer(tokenizer).path if tokenizer else None
    )


def locate_tokenizer(name: str) -> ModelFolder:
    """A file stands for its folder. No weights are downloaded."""
    return ModelFolder(
        _find(os.path.dirname(os.path.abspath(name)) if os.path.isfile(name) else name, None, weights=False)
    )


def _find(model: str, revision: str | None, weights: bool) -> Path:
    """A complete copy in the hub's cache is used without asking the hub, so that starting needs
    no network, and the weights do not change unless `revision` does."""
    path = Path(model).expanduser()
    if model and os.path.isdir(path):
        return path.resolve()
    if os.path.isfile(path):
        raise SetupError(f"{model} is a file; give the folder that holds config.json and the weights")
    if not _HUB_ID.fullmatch(model):
        raise SetupError(f"{model!r} is neither a folder nor a Hugging Face id such as owner/name")
    return _find_cached(model, revision, weights) or _download(model, revision, weights)


def _find_cached(model: str, revision: str | None, weights: bool) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(model, "config.json", revision=revision)
    except ValueError as error:
        raise SetupError(f"{model!r} is neither a folder nor a valid Hugging Face id") from error
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    has_tokenizer = any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model"))
    has_weights = any(all((folder / name).exists() for name in names) for names in _weight_choices(folder))
    return folder if has_tokenizer and (has_weights or not weights) else None


def _weight_choices(folder: Path) -> list[list[str]]:
    if (folder / INDEX_FILE).exists():
        return [sorted(set(json.loads((folder / INDEX_FILE).read_bytes())["weight_map"].values()))]
    return [[SINGLE_FILE], [PACKED_FILE]]


def _download(model: str, revision: str | None, weights: bool) -> Path:
    from huggingface_hub import errors, snapshot_download

    def fetch(names: list[str]) -> Path:
        return Path(str(snapshot_download(model, revision=revision, allow_patterns=names)))

    try:
        # The index comes first, so that other copies of the weights are left on the hub.
        folder = fetch([*SIDE_FILES, INDEX_FILE])
        return fetch([name for names in _weight_choices(folder) for name in names]) if weights else folder
    except errors.GatedRepoError as error:
        raise SetupError(f"{model} is gated: accept its terms on Hugging Face, then set HF_TOKEN") from error
    except errors.RevisionNotFoundError as error:
        raise SetupError(f"{model} has no revision {revision!r}") from error
    except errors.RepositoryNotFoundError as error:
        raise SetupError(
            f"{model} is not a folder, and Hugging Face has no such model (a private one needs HF_TOKEN)"
        ) from error
    except Exception as error:  # The hub's HTTP library, and so its errors, differ between versions.
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise SetupError(
            f"{model} is not a folder or in the cache, and could not be downloaded: {cause}"
        ) from error
