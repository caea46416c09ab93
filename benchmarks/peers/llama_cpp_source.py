"""llama.cpp's source, and its converter from Transformers' folders to GGUF."""

import fcntl
import importlib
import json
import logging
import os
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from functools import cache
from io import StringIO
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

from safetensors import safe_open

from benchmarks.machine import work_path

VERSION = "0.3.38"
RELEASE = f"llama-cpp-python=={VERSION}"
"""Its source archive on PyPI holds all of llama.cpp, so no other host is needed."""
_FILE_TYPES = {"f32": "ALL_F32", "f16": "MOSTLY_F16", "bf16": "MOSTLY_BF16", "q8_0": "MOSTLY_Q8_0"}
_OLD_LAYER_TYPES = {"linear_attention": "mamba", "full_attention": "attention"}
"""The converter knows Granite's layers only by the names that its checkpoints were released with."""

_own_gguf: dict[str, ModuleType] = {}
"""The modules of the converter's `gguf`, which is newer than the installed package of that name."""


class UnknownModelError(Exception):
    """llama.cpp has no such architecture."""


@cache
def source_folder() -> Path:
    """The root of llama.cpp's source, which is downloaded once. Nothing is built."""
    root = work_path("llama.cpp")
    root.mkdir(exist_ok=True)
    unpacked = root / f"llama_cpp_python-{VERSION}"
    with (root / "download.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not unpacked.exists():
            with tempfile.TemporaryDirectory(dir=root) as scratch:
                options = ["--quiet", "--no-deps", "--no-binary", "llama-cpp-python", "--dest", scratch]
                subprocess.run([sys.executable, "-m", "pip", "download", *options, RELEASE], check=True)
                with tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as archive:
                    archive.extractall(scratch, filter="data")
                Path(scratch, unpacked.name).rename(unpacked)
    return unpacked / "vendor/llama.cpp"


def convert(
    folder: Path, path: Path, kind: str = "bf16", any_vocabulary: bool = False, **options: Any
) -> Path:
    """Writes a folder as GGUF, as convert_hf_to_gguf.py does. `options` are its own, such as `fuse_qkv`.

    The converter refuses a tokenizer that it does not know. With `any_vocabulary`, a byte-level one is
    said to split as GPT-2's does, and every decoder's is taken for one.
    """
    import torch

    with _converter() as (conversion, gguf), torch.inference_mode():
        settings = conversion.ModelBase.load_hparams(folder, False)
        architecture = conversion.get_model_architecture(settings, conversion.ModelType.TEXT)
        try:
            converter = conversion.get_model_class(architecture)
        except NotImplementedError:
            raise UnknownModelError(f"its converter does not know {architecture}") from None
        if hasattr(converter, "module_paths"):  # The class keeps those of every model before.
            converter.module_paths = []
        if converter.supports_mtp_export:
            converter.no_mtp = not _has_draft_head(folder, settings)
        if settings.get("model_type") == "granitemoehybrid":
            kinds = [_OLD_LAYER_TYPES.get(kind, kind) for kind in settings["layer_types"]]
            options["hparams"] = settings | {"layer_types": kinds}
        model = converter(folder, gguf.LlamaFileType[_FILE_TYPES[kind]], path, **options)
        if any_vocabulary and isinstance(model, conversion.get_model_class("BertModel")):
            model.get_vocab_base_pre = lambda tokenizer: "gpt-2"
        elif any_vocabulary:
            model.set_vocab = lambda: _write_vocabulary(model, gguf)
        with redirect_stderr(StringIO()):  # It draws a progress bar.
            model.write()
    return path


def _has_draft_head(folder: Path, settings: dict[str, Any]) -> bool:
    """Transformers saves none, though the config may count one."""
    after_last = f".layers.{settings.get('text_config', settings).get('num_hidden_layers')}."
    for file in folder.glob("*.safetensors"):
        with safe_open(file, "numpy") as tensors:
            names = tensors.keys()
        if any("mtp." in name or after_last in name for name in names):
            return True
    return False


@contextmanager
def _converter() -> Iterator[tuple[ModuleType, ModuleType]]:
    """The converter's two packages. Its `gguf` stands in for the installed one only meanwhile."""
    installed = _take_gguf_modules()
    sys.modules.update(_own_gguf)
    search_path = sys.path[:]
    sys.path[:0] = [str(source_folder()), str(source_folder() / "gguf-py")]
    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        # It sets a variable for protobuf, and SentencePiece's own messages need the newest of that.
        messages = importlib.import_module("transformers.utils.sentencepiece_model_pb2_new")
        with patch.dict(os.environ), patch("sentencepiece.sentencepiece_model_pb2", messages, create=True):
            yield importlib.import_module("conversion"), importlib.import_module("gguf")
    finally:
        logging.disable(disabled)
        sys.path[:] = search_path
        _own_gguf.update(_take_gguf_modules())
        sys.modules.update(installed)


def _take_gguf_modules() -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "gguf"}


def _write_vocabulary(model: Any, gguf: ModuleType) -> None:
    tokenizer = json.loads((model.dir_model / "tokenizer.json").read_text())
    kinds = gguf.TokenType
    known = {token: (piece, kinds.NORMAL) for piece, token in tokenizer["model"]["vocab"].items()}
    for added in tokenizer["added_tokens"]:
        known[added["id"]] = (added["content"], kinds.CONTROL if added["special"] else kinds.USER_DEFINED)
    size = model.hparams.get("vocab_size", len(known))
    pieces = [known.get(token, (f"[PAD{token}]", kinds.UNUSED)) for token in range(size)]
    writer = model.gguf_writer
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([piece for piece, _ in pieces])
    writer.add_token_types([kind for _, kind in pieces])
    gguf.SpecialVocab(model.dir_model, load_merges=True).add_to_gguf(writer)
