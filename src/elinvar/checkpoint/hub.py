"""Models from Hugging Face.

A complete copy in the hub's cache is used without asking the hub, so that starting needs no
network. An incomplete one is filled in from its own commit, so the weights do not change unless the
revision does.
"""

import logging
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

from elinvar.checkpoint.adapter_files import is_adapter
from elinvar.checkpoint.disk_cache import cached_by_key
from elinvar.checkpoint.download import ask_hub
from elinvar.checkpoint.folder import (
    ADAPTER_FILE,
    ADAPTER_WEIGHTS_FILE,
    INDEX_FILE,
    PACKED_FILE,
    ROOT_FILES,
    SHARD_FILES,
    SIDE_FILES,
    SINGLE_FILE,
    TOKENIZER_FILES,
    ModelFolder,
    lacks_config,
)
from elinvar.checkpoint.modules import MODULES_FILE, PIPELINE_FILE, Module
from elinvar.checkpoint.templates import read_template
from elinvar.checkpoint.tensors import read_index
from elinvar.errors import SetupError

CheckArchitecture: TypeAlias = Callable[[str, str], object]
"""Is given a GGUF file's name and its architecture before it is downloaded, and may raise."""

_log = logging.getLogger(__name__)

# The index is among them, so that other copies of the weights are left on the hub.
_SMALL_FILES = (*SIDE_FILES, INDEX_FILE, *ROOT_FILES)
_OTHER_TOKENIZER_FILES = (
    *("tokenizer.model", "vocab.json", "merges.txt", "tekken.json"),
    *("vocab.txt", "sentencepiece.bpe.model"),
)
"""They are not needed beside tokenizer.json."""
# Transformers' classes without a head that generates.
_POOLING_CLASS = re.compile(r"(?<!LMHead)Model\b|For(MaskedLM|PreTraining|SequenceClassification)")
# The version, two counts and the key's length come before the key, and the type of strings after it.
_ARCHITECTURE = re.compile(
    rb"GGUF.{28}general\.architecture\x08\0\0\0(?P<length>.{8})(?P<rest>.*)", re.DOTALL
)


def find_folder(model: str, revision: str | None, before_weights: Callable[[Path], object] | None) -> Path:
    """A model's folder in the hub's cache, downloaded if need be.

    `before_weights` is given the folder before any weights are downloaded. Without it, none are.
    """
    wanted = _SMALL_FILES if before_weights else TOKENIZER_FILES
    first_files = ("config.json", "tokenizer_config.json", MODULES_FILE, ADAPTER_FILE)
    cached = (_cached(model, name, revision) for name in first_files)
    folder = next((file.parent for file in cached if file), None)
    if folder and (not before_weights or any(folder.rglob("*.safetensors"))):
        listed = _list_files(model, folder, may_ask=False)
    else:
        folder = _download_small_files(model, revision)
        listed = _list_files(model, folder, may_ask=True)
    listed = listed or _list_if_in_doubt(model, folder, wanted)
    _add_small_files(model, folder, wanted, listed)
    if before_weights and _is_adapter(folder, listed):
        _add_small_files(model, folder, [ADAPTER_WEIGHTS_FILE], listed or [ADAPTER_WEIGHTS_FILE])
    elif before_weights:
        _add_module_files(model, folder, listed)
        _add_weights(model, folder, before_weights)
    return folder


def find_gguf(
    model: str, parts: list[str], revision: str | None, check_architecture: CheckArchitecture
) -> Path:
    """Downloads those parts of a GGUF file that are not cached, and returns the first one's path."""
    cached = [_cached(model, name, revision) for name in parts]
    if cached[0] and all(cached):
        return cached[0]
    _check_first_bytes(model, parts[0], revision, check_architecture)
    path = _download(model, parts, revision) / parts[0]
    if not path.exists():
        raise SetupError(f"{model} has no file {parts[0]}")
    return path


def commit_of(path: Path) -> str:
    """The commit that a file or folder in the hub's cache belongs to."""
    return next(part.name for part in (path, *path.parents) if part.parent.name == "snapshots")


def _download_small_files(model: str, revision: str | None) -> Path:
    names = [name for name in _SMALL_FILES if name not in _OTHER_TOKENIZER_FILES]
    folder = _download(model, [*names, ADAPTER_FILE], revision)
    if not (folder / "tokenizer.json").exists():
        _download(model, list(_OTHER_TOKENIZER_FILES), commit_of(folder))
    return folder


def _is_adapter(folder: Path, listed: list[str]) -> bool:
    return is_adapter(folder) and {SINGLE_FILE, INDEX_FILE, PACKED_FILE}.isdisjoint(listed)


def _add_module_files(model: str, folder: Path, listed: list[str]) -> None:
    """Downloads the small files in the subfolders of a sentence-transformers model."""
    wanted: list[str] = []
    for module in _modules(folder):
        is_optional = module.kind in ("Normalize", "Dropout")
        if not is_optional and not (folder / module.file("config.json")).exists():
            listed = listed or _list_files(model, folder, may_ask=True)
        names = (*SIDE_FILES, INDEX_FILE) if module.kind == "Transformer" else ("config.json",)
        wanted += map(module.file, names)
    _add_small_files(model, folder, wanted, listed)


def _modules(folder: Path) -> list[Module]:
    """Empty if modules.json is damaged, which is reported only if the task needs it."""
    if (folder / MODULES_FILE).exists():
        with suppress(SetupError):
            return ModelFolder(folder).modules
    return []


def _add_weights(model: str, folder: Path, before_download: Callable[[Path], object]) -> None:
    small_files = ModelFolder(folder)
    path = small_files.path
    if (path / INDEX_FILE).exists():
        weights = [path / name for name in sorted(set(read_index(small_files).values()))]
    elif (path / SINGLE_FILE).exists() or small_files.is_converted:
        weights = []
    else:
        weights = [path / SINGLE_FILE, path / PACKED_FILE]  # Whichever the hub has.
    if not small_files.is_converted:
        weights += [folder / module.file(SINGLE_FILE) for module in _modules(folder) if module.has_weights]
    if not (missing := [str(file.relative_to(folder)) for file in weights if not file.exists()]):
        return
    if not small_files.has("config.json") and not small_files.has(MODULES_FILE):
        raise lacks_config(model, folder, f"so if it holds GGUF files, name one as {model}/FILE.gguf")
    before_download(folder)
    _download(model, missing, commit_of(folder))


def _check_first_bytes(model: str, name: str, revision: str | None, check: CheckArchitecture) -> None:
    """Refuses a GGUF file of an unsupported architecture, which converters write as the first key."""
    first_bytes = bytes.fromhex(ask_hub("first_bytes", model, revision, name))
    if found := _ARCHITECTURE.match(first_bytes):
        length = int.from_bytes(found["length"], "little")
        check(f"{model}/{name}", found["rest"][:length].decode(errors="replace"))


def _list_files(model: str, folder: Path, may_ask: bool) -> list[str]:
    """The files of a folder's commit, or none if they are not known."""
    import huggingface_hub

    commit = commit_of(folder)
    # Only newer versions of the hub's library keep the list, and have this function and its error.
    with suppress(Exception):
        return [file.path for file in huggingface_hub.get_cached_repo_tree(model, revision=commit)]
    with suppress(SetupError):
        key = ["files", model, commit]
        return cached_by_key(key, lambda: ask_hub("list_files", model, commit) if may_ask else None) or []
    return []


def _list_if_in_doubt(model: str, folder: Path, wanted: Sequence[str]) -> list[str]:
    """Asks the hub for the files of a copy that looks incomplete."""
    if not (doubts := [name for name in _doubts(model, folder) if name in wanted]):
        return []
    if not (listed := _list_files(model, folder, may_ask=True)):
        _log.warning(
            "The cached copy of %s has no %s, and the hub could not be asked whether it should",
            model,
            " and no ".join(doubts),
        )
    return listed


def _doubts(model: str, path: Path) -> list[str]:
    """What most models have, this folder lacks, and the cache does not record as absent from the hub."""
    from huggingface_hub import try_to_load_from_cache

    folder = ModelFolder(path)
    if folder.path != path or is_adapter(path):
        return []  # The modules' files are checked by themselves, and an adapter needs no others.
    if folder.has(MODULES_FILE):
        own = [PIPELINE_FILE]
    elif _POOLING_CLASS.search(str(folder.read_json("config.json").get("architectures"))):
        own = [MODULES_FILE]  # Transformers leaves it on the hub, and it decides the pooling.
    else:
        own = ["generation_config.json"]
    usual = ["config.json", *own, "tokenizer_config.json"]
    if not any(map(folder.has, _OTHER_TOKENIZER_FILES)):
        usual.append("tokenizer.json")
    if "generation_config.json" in usual and not read_template(folder):
        usual.append("chat_template.jinja")
    if any(path.glob(SHARD_FILES)):
        usual.append(INDEX_FILE)
    return [name for name in usual if try_to_load_from_cache(model, name, revision=commit_of(path)) is None]


def _add_small_files(model: str, folder: Path, wanted: Sequence[str], listed: list[str]) -> None:
    """Downloads the `wanted` files that are `listed` for the folder's commit, and that it lacks."""
    unused = _OTHER_TOKENIZER_FILES if "tokenizer.json" in listed else ()
    needed = [name for name in wanted if name in listed and name not in unused]
    if not (names := [name for name in needed if not (folder / name).exists()]):
        return
    problem = f"the cached copy of {model} lacks {', '.join(names)}"
    try:
        _download(model, names, commit_of(folder))
    except SetupError as error:
        raise SetupError(f"{problem}: {error}") from error
    # Without a network, the library may return the folder as it is.
    if not all((folder / name).exists() for name in names):
        raise SetupError(f"{problem}, and the hub could not be reached")


def _cached(model: str, name: str, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        found = try_to_load_from_cache(model, name, revision=revision)
    except ValueError as error:
        raise SetupError(f"{model!r} is neither a folder nor a valid Hugging Face id") from error
    return Path(found) if isinstance(found, str) else None


def _download(model: str, names: list[str], revision: str | None) -> Path:
    return Path(ask_hub("download", model, revision, names))
