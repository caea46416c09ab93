"""A snapshot of the small files of a model's folder."""

import json
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from elinvar.checkpoint.gguf.header import read_header
from elinvar.checkpoint.modules import MODULES_FILE, PIPELINE_FILE, TRANSFORMER_FILES, Module, parse_modules
from elinvar.errors import SetupError

VOCABULARY_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "tekken.json",
    "vocab.txt",
    "sentencepiece.bpe.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
)
TOKENIZER_FILES = (
    *VOCABULARY_FILES,
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
)
SIDE_FILES = ("config.json", "generation_config.json", *TOKENIZER_FILES, *TRANSFORMER_FILES)
"""Everything that is ever read beside the model's weights, but for their index."""
ROOT_FILES = (MODULES_FILE, PIPELINE_FILE)
"""These stay at the top of a folder whose model is in a subfolder."""

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
PACKED_FILE = "elinvar.safetensors"
SHARD_FILES = "model*-of-*.safetensors"
ADAPTER_FILE = "adapter_config.json"
ADAPTER_WEIGHTS_FILE = "adapter_model.safetensors"


def refuse_lfs_pointer(path: Path, head: bytes) -> None:
    if head.startswith(b"version https://git-lfs"):
        raise SetupError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull` there")


def lacks_config(model: Path | str, path: Path, otherwise: str) -> SetupError:
    """The error for a folder without config.json, which says what it is if that can be told."""
    if (path / ADAPTER_FILE).exists():
        return SetupError(
            f"{model} is a LoRA adapter, and a whole model is needed here; merge it into its model first, "
            "with PEFT's merge_and_unload"
        )
    if (path / "params.json").exists():
        return SetupError(
            f"{model} has params.json and no config.json; use the model in Transformers' format"
        )
    return SetupError(f"{model} has no config.json, {otherwise}")


def read_file(path: Path) -> bytes | None:
    """A small file's content, or None if there is no such file."""
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise SetupError(f"{path} cannot be read: {error}") from error
    refuse_lfs_pointer(path, data)
    return data


def decode_text(path: Path, data: bytes) -> str:
    """A file's text. Byte-order marks and UTF-16 are understood."""
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeError as error:
        raise SetupError(f"{path} cannot be read: {error}") from error


def decode_json(path: Path, text: str) -> Any:
    try:
        return json.loads(text, object_hook=_decode_float)
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{path} is not valid JSON ({error}); download it again") from error


def decode_object(path: Path, text: str) -> dict[str, Any]:
    """A file's JSON object."""
    content = decode_json(path, text)
    if not isinstance(content, dict):
        raise SetupError(f"{path} must hold a JSON object")
    return content


def _decode_float(value: dict[str, Any]) -> Any:
    """Transformers writes a float that JSON lacks as an object."""
    is_float = len(value) == 1 and value.get("__float__") in ("Infinity", "-Infinity", "NaN")
    return float(value["__float__"]) if is_float else value


class ModelFolder:
    """A model's configuration, tokenizer and templates, as they were when this was made.

    It never reads a file again, so later changes on disk cannot reach an answer. It can be pickled.
    """

    def __init__(self, path: Path, tokenizer_path: Path | None = None) -> None:
        self.root = path
        """A folder, or a GGUF file, which stands for one."""
        self.path = path
        """Where the model's config and weights are: the root, or the subfolder that modules.json names."""
        self.tokenizer_path = tokenizer_path
        """Another folder, whose tokenizer files replace this one's."""
        self.is_gguf = path.is_file()
        self.gguf = read_header(path).contents if self.is_gguf else None
        self._contents: dict[str, bytes] = {}
        self._problems: dict[str, str] = {}
        """Why a file could not be read. That is an error only once the file is needed."""
        self._root_files = list(ROOT_FILES)
        self._take(ROOT_FILES)
        with suppress(SetupError):  # It is raised again if the modules are needed.
            self._take_modules()
        self._take([*SIDE_FILES, INDEX_FILE])
        self.is_converted = (self.path / PACKED_FILE).exists()

    def side_files(self) -> dict[Path, bytes]:
        """The files that belong beside a copy of the weights, by their paths within the root."""
        subfolder = self.path.relative_to(self.root)
        paths = {name: subfolder / name for name in SIDE_FILES}
        paths |= {name: Path(name) for name in self._root_files}
        return {path: data for name, path in paths.items() if (data := self.read_bytes(name)) is not None}

    def file(self, name: str) -> Path:
        """Where a file was read from, for messages."""
        return self._owner(name) / name

    def has(self, name: str) -> bool:
        return name in self._contents or name in self._problems

    def read_bytes(self, name: str) -> bytes | None:
        """A file's content, or None if there is no such file."""
        if name in self._problems:
            raise SetupError(self._problems[name])
        return self._contents.get(name)

    def read_text(self, name: str) -> str | None:
        """A file's text, or None if there is no such file."""
        data = self.read_bytes(name)
        return None if data is None else decode_text(self.file(name), data)

    def read_json(self, name: str) -> dict[str, Any]:
        """A file's JSON object, which is empty if there is no such file."""
        text = self.read_text(name)
        return {} if text is None else decode_object(self.file(name), text)

    def _take(self, names: Iterable[str]) -> None:
        for name in names:
            if name in ("tekken.json", "vocab.txt", "sentencepiece.bpe.model") and self.has("tokenizer.json"):
                continue  # It is large, and holds the same vocabulary.
            try:
                if (data := self._read_from_disk(name)) is not None:
                    self._contents[name] = data
            except SetupError as error:
                self._problems[name] = str(error)

    def _take_modules(self) -> None:
        if not self.modules:
            return
        first, *others = self.modules
        if first.kind == "Transformer" and not any(self.root.glob("*.safetensors")):
            self.path = self.root / first.path
        configs = [module.file("config.json") for module in others if module.path]
        self._root_files += configs
        self._take(configs)

    def _owner(self, name: str) -> Path:
        if name in self._root_files:
            return self.root
        return (self.tokenizer_path or self.path) if name in TOKENIZER_FILES else self.path

    def _read_from_disk(self, name: str) -> bytes | None:
        if not self._owner(name).is_file():
            return read_file(self.file(name))
        header = read_header(self._owner(name))
        if name == "tokenizer.json" and header.tokenizer_problem:
            raise SetupError(header.tokenizer_problem)
        return header.files[name].encode() if name in header.files else None

    @cached_property
    def config(self) -> dict[str, Any]:
        if not self.has("config.json"):
            raise lacks_config(self.path, self.path, "so it is not a Hugging Face model folder")
        return self.read_json("config.json")

    @cached_property
    def modules(self) -> list[Module]:
        """Empty, unless sentence-transformers saved the folder."""
        if (text := self.read_text(MODULES_FILE)) is None:
            return []
        file = self.file(MODULES_FILE)
        return parse_modules(file, decode_json(file, text))

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        return self.read_json("generation_config.json")

    @cached_property
    def tokenizer_config(self) -> dict[str, Any]:
        return self.read_json("tokenizer_config.json")

    def end_ids(self) -> set[int]:
        """The end tokens that the two configurations name. The tokenizer may name another."""
        found: set[int] = set()
        for name, source in (
            ("config.json", self.config),
            ("config.json", self.config.get("text_config")),
            ("generation_config.json", self.generation_config),
        ):
            value = source.get("eos_token_id") if isinstance(source, dict) else None
            if value is None:
                continue
            ids = value if isinstance(value, list) else [value]
            if not all(isinstance(token, int) for token in ids):
                raise SetupError(f"eos_token_id in {self.path / name} must be a token id or a list of them")
            found.update(ids)
        return found
