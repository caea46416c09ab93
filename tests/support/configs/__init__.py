"""Small configs. Each module's `CONFIGS` has Transformers' settings by `model_type`.

Its `GGUF_CHANGES` replace those that GGUF cannot hold, and `GGUF_FOLDED` lists the types whose values
llama.cpp's converter rounds.
"""

import importlib
import pkgutil

from tests.support import tiny

TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": tiny.END}
SIZES = {
    "vocab_size": tiny.TOKENS,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "max_position_embeddings": 512,
}


def _declared(name):
    names = [f"{__name__}.{found.name}" for found in pkgutil.iter_modules(__path__)]
    return [getattr(importlib.import_module(module), name, {}) for module in names]


def all_configs():
    return {family: settings for table in _declared("CONFIGS") for family, settings in table.items()}


def all_gguf_changes():
    return {family: changes for table in _declared("GGUF_CHANGES") for family, changes in table.items()}


def all_gguf_folded():
    return set().union(*_declared("GGUF_FOLDED"))
