"""Models from Hugging Face.

A complete copy in the hub's cache is used without asking the hub, so that starting needs no
network, and the weights do not change unless the revision does.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from elinvar.checkpoint.folder import SIDE_FILES, ModelFolder
from elinvar.checkpoint.tensors import INDEX_FILE, PACKED_FILE, SINGLE_FILE, read_index
from elinvar.errors import SetupError


def find_folder(model: str, revision: str | None, weights: bool) -> Path:
    """A model's folder in the hub's cache, downloaded if need be, with or without its `weights`."""
    if (config := _cached(model, "config.json", revision)) and _is_complete(config.parent, weights):
        return config.parent
    # The index comes first, so that other copies of the weights are left on the hub.
    folder = _download(model, [*SIDE_FILES, INDEX_FILE], revision)
    if not weights:
        return folder
    if not (folder / "config.json").exists():
        raise SetupError(f"{model} has no config.json; if it holds GGUF files, name one as {model}/FILE.gguf")
    return _download(model, [name for names in _weight_choices(folder) for name in names], revision)


def find_files(model: str, names: list[str], revision: str | None) -> Path:
    """Downloads those of the files that are not cached, and returns the first one's path."""
    cached = [_cached(model, name, revision) for name in names]
    if cached[0] and all(cached):
        return cached[0]
    path = _download(model, names, revision) / names[0]
    if not path.exists():
        raise SetupError(f"{model} has no file {names[0]}")
    return path


def commit_of(path: Path) -> str:
    """The commit that a file or folder in the hub's cache belongs to."""
    return next(part.name for part in (path, *path.parents) if part.parent.name == "snapshots")


def _is_complete(folder: Path, weights: bool) -> bool:
    has_tokenizer = any(
        (folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "merges.txt")
    )
    has_weights = any(all((folder / name).exists() for name in names) for names in _weight_choices(folder))
    return has_tokenizer and (has_weights or not weights)


def _weight_choices(folder: Path) -> list[list[str]]:
    """Sets of file names, any one of which holds all the weights."""
    if (folder / INDEX_FILE).exists():
        return [sorted(set(read_index(ModelFolder(folder)).values()))]
    return [[SINGLE_FILE], [PACKED_FILE]]


def _cached(model: str, name: str, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        found = try_to_load_from_cache(model, name, revision=revision)
    except ValueError as error:
        raise SetupError(f"{model!r} is neither a folder nor a valid Hugging Face id") from error
    return Path(found) if isinstance(found, str) else None


def _download(model: str, names: list[str], revision: str | None) -> Path:
    from huggingface_hub import snapshot_download

    with _explained(model, revision):
        return Path(str(snapshot_download(model, revision=revision, allow_patterns=names)))


@contextmanager
def _explained(model: str, revision: str | None) -> Iterator[None]:
    """Turns the hub's errors into messages that name the cure."""
    from huggingface_hub import errors

    try:
        yield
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
