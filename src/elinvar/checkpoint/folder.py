"""The small files of a model's folder."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from elinvar.checkpoint.gguf.header import read_header
from elinvar.errors import SetupError

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
)
SIDE_FILES = ("config.json", "generation_config.json", *TOKENIZER_FILES)
"""Everything but the weights that is ever read."""


def refuse_lfs_pointer(path: Path, head: bytes) -> None:
    if head.startswith(b"version https://git-lfs"):
        raise SetupError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull` there")


@dataclass(frozen=True)
class ModelFolder:
    """A model's files on this machine, with readers for its configuration and tokenizer."""

    path: Path
    """A folder, or a GGUF file, which stands for one."""
    tokenizer_path: Path | None = None
    """Another folder, whose tokenizer files replace this one's."""

    @property
    def is_gguf(self) -> bool:
        return self.path.is_file()

    def file(self, name: str) -> Path:
        return self._owner(name) / name

    def _owner(self, name: str) -> Path:
        return (self.tokenizer_path or self.path) if name in TOKENIZER_FILES else self.path

    def read_text(self, name: str) -> str | None:
        """A file's text, or None if there is no such file. Byte-order marks and UTF-16 are understood."""
        if self._owner(name).is_file():
            header = read_header(self._owner(name))
            if name == "tokenizer.json" and header.tokenizer_problem:
                raise SetupError(header.tokenizer_problem)
            return header.files.get(name)
        path = self.file(name)
        try:
            data = path.read_bytes()
            refuse_lfs_pointer(path, data)
            return data.decode(json.detect_encoding(data))
        except FileNotFoundError:
            return None
        except (OSError, UnicodeError) as error:
            raise SetupError(f"{path} cannot be read: {error}") from error

    def read_json(self, name: str) -> dict[str, Any]:
        """A file's JSON object, which is empty if there is no such file."""
        text = self.read_text(name)
        try:
            content = {} if text is None else json.loads(text)
        except (ValueError, RecursionError) as error:
            raise SetupError(f"{self.file(name)} is not valid JSON ({error}); download it again") from error
        if not isinstance(content, dict):
            raise SetupError(f"{self.file(name)} must hold a JSON object")
        return content

    @cached_property
    def config(self) -> dict[str, Any]:
        if self.read_text("config.json") is None:
            if (self.path / "adapter_config.json").exists():
                raise SetupError(
                    f"{self.path} is a LoRA adapter; merge it into its model first, with PEFT's "
                    "merge_and_unload"
                )
            raise SetupError(f"{self.path} has no config.json, so it is not a Hugging Face model folder")
        return self.read_json("config.json")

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
