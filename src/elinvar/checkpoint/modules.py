"""modules.json, in which sentence-transformers lists the parts of a model and their subfolders."""

from pathlib import Path, PurePosixPath
from typing import NamedTuple

from elinvar.errors import SetupError

MODULES_FILE = "modules.json"
PIPELINE_FILE = "config_sentence_transformers.json"
"""The prompts, and what kind of model it is."""
TRANSFORMER_FILES = tuple(
    f"sentence_{name}_config.json" for name in ("bert", "roberta", "distilbert", "camembert", "xlm-roberta")
)
"""The Transformer module's settings are in the first of these that exists."""


class Module(NamedTuple):
    type: str
    """The full name of its class."""
    path: str
    """Its subfolder, which is empty for the folder itself."""

    @property
    def kind(self) -> str:
        """The class without its package, which differs between versions. Another library's stays whole."""
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type

    @property
    def has_weights(self) -> bool:
        return self.kind in ("Dense", "LayerNorm")

    def file(self, name: str) -> str:
        return f"{self.path}/{name}" if self.path else name


def parse_modules(file: Path, content: object) -> list[Module]:
    if not isinstance(content, list) or not content:
        raise SetupError(f"{file} must hold a JSON list of modules")
    return [_parse_module(file, entry) for entry in content]


def _parse_module(file: Path, entry: object) -> Module:
    match entry:
        case {"type": str(name), "path": str(given)}:
            path = PurePosixPath(given)
            if path.is_absolute() or ".." in path.parts or not given.isprintable():
                raise SetupError(f"{file} names {given[:200]!r}, which is not a subfolder")
            return Module(name, "/".join(path.parts))
    raise SetupError(f'each module in {file} must have a "type" and a "path"')
